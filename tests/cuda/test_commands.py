"""The commands and the benchmarks that need a GPU, each in a process of its own."""

import json
import subprocess
import sys

from tests import stubcuda
from tests.support import REPOSITORY
from tests.support.stub_runs import write_examples
from torchtitan_ext.kernels.twins import COMMON_TWINS

TINY = ["--model.n_layers=2", "--model.dim=64", "--model.n_heads=4", "--model.n_kv_heads=2", "--model.ffn_dim=160"]
TINY += ["--model.vocab_size=320", "--training.seq_len=64", "--training.local_batch_size=4", "--training.steps=2"]


def python(*arguments, cards=1, **environment):
    environment = stubcuda.environment(count=cards) | environment
    return subprocess.run([sys.executable, *arguments], cwd=REPOSITORY, env=environment, capture_output=True, text=True)


def succeeds(*arguments, **options):
    result = python(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr if "--json" not in arguments else json.loads(result.stdout)


def test_the_main_job_trains_on_every_card_and_then_generates(tmp_path):
    data = [f"--{key}={value}" for key, value in write_examples(tmp_path / "rows.jsonl", [5, 20, 9] * 40).items()]
    job = ["--training.enable_cpu_offload", "--lora.enable", "--lora.quantize_base=nf4", "--checkpoint.enable"]
    job += [f"--job.dump_folder={tmp_path}", "--metrics.log_freq=1"]
    log = succeeds("-m", "torchtitan_ext", "train", "debug_model", *TINY, *data, *job, cards=2)
    assert "RTX 4090" in log and "step:  2" in log and all(twin in log for twin in COMMON_TWINS)
    succeeds("-m", "torchtitan_ext", "generate", tmp_path, "--prompt=Say a.", "--max-new-tokens=3")


def test_doctor_finds_the_card_and_that_it_computes_nothing(tmp_path):
    result = python("-m", "torchtitan_ext", "doctor", "--json", cards=2, XDG_CACHE_HOME=str(tmp_path))
    checks = json.loads(result.stdout)["checks"]
    assert "RTX 4090" in checks["GPU 1"]["finding"] and checks["pinning"]["ok"] and checks["collectives"]["ok"]
    assert result.returncode != 0 and "runs no kernels" in checks["offload"]["finding"]


def test_the_gpu_benchmarks_main_job_and_kernels_run():
    result = succeeds("benchmarks/gpu.py", "--json", "--tiny", "--only", "4 x 8,192", "8B LoRA", "kernels")
    assert [row for row in result["steps"] if "error" in row and "not installed" not in row["error"]] == []
    assert [row for row in result["kernels"] if {type(row["ours"]), type(row["reference"])} != {float}] == []


def test_the_hosts_time_is_compared_with_the_peers():
    rows = succeeds("benchmarks/host_time.py", "--json", "--tiny", "--rounds=1")["rows"]
    assert [row["target"] for row in rows] == [0.5, 0.7, 0.8, 0.8] and all(row["over_peer"] > 0 for row in rows)

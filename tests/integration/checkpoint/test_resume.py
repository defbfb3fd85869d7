"""Real runs that are interrupted and resumed, against runs that were left alone."""

import json
import subprocess
import sys

import pytest
import torch

from benchmarks import kill_and_resume
from tests.support.ranks import on_ranks
from tests.support.runs import LORA, STEPS, final_state, logged, run
from tests.support.training import FLOAT8, FP32, OFFLOAD, STOCK, relative_error
from torchtitan_ext.errors import UserError

COMPACT = {"optimizer.state": "compact"}
TENSOR = {"parallelism.tensor_parallel_degree": 2, "training.local_batch_size": 6}
PIPELINE = {"parallelism.pipeline_parallel_degree": 2}


def run_unbroken_and_broken(folder, values):
    run(folder / "unbroken", values)
    run(folder / "broken", values, stop_after=1)
    run(folder / "broken", values | {"checkpoint.interval": 3, "checkpoint.async_mode": "async"}, crash_after=4)
    run(folder / "broken", values)


def assert_resumes_exactly(folder, values, ranks=1, device="cpu"):
    if ranks == 1:
        values = {"training.local_batch_size": 6} | values
    on_ranks(ranks, run_unbroken_and_broken, folder, values, device=device)
    broken, unbroken = folder / "broken", folder / "unbroken"
    assert {path.name for path in broken.glob("checkpoint/step-*")} == {"step-1", "step-3", "step-6"}
    torch.testing.assert_close(final_state(broken), final_state(unbroken), rtol=0, atol=0)
    assert logged(broken, "step") == list(range(1, STEPS + 1))  # steps 4 and 5 were trained twice
    for name in ("loss", "grad_norm", "lr", "tokens_seen"):
        assert logged(broken, name) == logged(unbroken, name)


@pytest.mark.parametrize(
    ("ranks", "values"),
    [
        pytest.param(1, FP32, id="fp32"),
        pytest.param(1, {"model.tie_embeddings": True, "data.shuffle": True}, id="bf16-tied-shuffled"),
        pytest.param(1, OFFLOAD | FP32, id="fast-fp32"),
        pytest.param(3, OFFLOAD, id="fast-bf16"),
        pytest.param(1, STOCK, id="stock"),
        pytest.param(2, OFFLOAD | COMPACT, id="compact"),
        pytest.param(2, LORA, id="lora-dropout"),
        pytest.param(1, LORA | OFFLOAD | {"lora.quantize_base": "nf4"}, id="qlora"),
        pytest.param(2, OFFLOAD | TENSOR, id="tensor-parallel"),
        pytest.param(2, OFFLOAD | PIPELINE, id="pipeline"),
    ],
)
@pytest.mark.exhaustive_cases("fp32", "fast-bf16")
def test_a_twice_resumed_run_equals_an_unbroken_one(tmp_path, ranks, values):
    assert_resumes_exactly(tmp_path, values, ranks)


def test_so_does_one_with_its_state_on_disk(tmp_path):
    assert_resumes_exactly(tmp_path, OFFLOAD | {"offload.disk_path": str(tmp_path / "state")})


def test_so_does_one_on_an_accelerator(tmp_path, accelerator):
    values = OFFLOAD | {"offload.resident_layers": 1, "debug.deterministic": True}
    assert_resumes_exactly(tmp_path, values, device=accelerator())


def test_so_does_one_on_packed_examples_over_several_epochs(tmp_path):
    rows = [{"prompt": f"{n} + {n}?", "completion": str(2 * n) * (n % 3 + 1)} for n in range(40)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"training.dataset": "sft", "training.dataset_path": str(tmp_path / "rows.jsonl"), "training.seq_len": 96}
    assert_resumes_exactly(tmp_path, data | {"training.global_batch_size": 6, "training.local_batch_size": 3})


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    on_ranks(1, run, folder, FP32)
    return folder


@pytest.mark.parametrize(
    "legs",
    [
        pytest.param([(2, OFFLOAD), (3, {}), (1, STOCK)], id="2-3-1-ranks"),
        pytest.param([(2, TENSOR), (2, PIPELINE | OFFLOAD), (4, TENSOR | OFFLOAD)], id="tensor-pipeline"),
        pytest.param(
            [
                (1, {"compile.enable": True, "compile.backend": "aot_eager"}),
                (2, {"parallelism.data_parallel_replicate_degree": 2, "activation_checkpoint.mode": "full"}),
                (1, OFFLOAD | {"offload.activations": True}),
            ],
            id="compile-replicas-recompute",
        ),
    ],
)
def test_a_run_resumes_on_other_layouts(tmp_path, unbroken, legs):
    for ranks, values in legs:
        on_ranks(ranks, run, tmp_path, FP32 | values, stop_after=2)
    ours, theirs = final_state(tmp_path), final_state(unbroken)
    assert ours.keys() == theirs.keys()
    for ending in (".weight", ".exp_avg", ".exp_avg_sq", ".step", "tokens_seen"):
        assert relative_error(*({k: v for k, v in s.items() if k.endswith(ending)} for s in (ours, theirs))) < 1e-5
    assert logged(tmp_path, "step") == list(range(1, STEPS + 1))
    for name in ("loss", "grad_norm"):
        assert relative_error(logged(tmp_path, name), logged(unbroken, name)) < 1e-5


def run_in_turn(folder, legs):
    for values in legs:
        run(folder, values, stop_after=2)


@pytest.mark.parametrize("switch", [FLOAT8, OFFLOAD | COMPACT], ids=["float8", "compact"])
def test_options_that_change_the_maths_can_be_switched_on_and_off(tmp_path, unbroken, switch):
    on_ranks(1, run_in_turn, tmp_path / "switched", [{}, switch, {}])
    on_ranks(1, run_in_turn, tmp_path / "forgetful", [{}, {"checkpoint.exclude_from_loading": ["optimizer"]}, {}])

    def error_of_the_moments(folder):
        states = final_state(folder), final_state(unbroken)
        return relative_error(*({k: v for k, v in state.items() if k.endswith("_sq")} for state in states))

    assert relative_error(logged(tmp_path / "switched", "loss"), logged(unbroken, "loss")) < 2e-3
    assert error_of_the_moments(tmp_path / "switched") < 0.05 < 0.2 < error_of_the_moments(tmp_path / "forgetful")


def run_from_a_seed(folder):
    run(folder, {"checkpoint.create_seed_checkpoint": True})
    run(folder, FP32 | {"debug.seed": 1})  # the data is not shuffled, so this seed only picks the weights
    run(folder, FP32 | {"debug.seed": 1})  # it has finished, so nothing is left to do


def test_a_seed_checkpoint_decides_the_starting_weights(tmp_path, unbroken):
    on_ranks(1, run_from_a_seed, tmp_path)
    assert logged(tmp_path, "loss") == logged(unbroken, "loss")


def test_lora_on_a_checkpoint_starts_from_its_weights(tmp_path, unbroken):
    base = FP32 | {"checkpoint.initial_load_path": str(unbroken), "training.local_batch_size": 6}
    assert_resumes_exactly(tmp_path, base | LORA)
    on_ranks(1, run, tmp_path / "full", base, stop_after=1)
    first_losses = [logged(folder, "loss")[0] for folder in (tmp_path / "broken", tmp_path / "full", unbroken)]
    assert first_losses[0] == pytest.approx(first_losses[1], rel=1e-6) and first_losses[1] < first_losses[2] - 0.1


def test_other_data_is_refused_before_anything_is_overwritten(unbroken):
    before = {name: (unbroken / name).read_bytes() for name in ("config.json", "metrics.jsonl")}
    with pytest.raises(UserError, match=r"other data: training\.seq_len was 32 and is now 16"):
        on_ranks(1, run, unbroken, {"training.seq_len": 16})
    assert before == {name: (unbroken / name).read_bytes() for name in before}


@pytest.mark.exhaustive
def test_a_job_that_is_killed_three_times_ends_as_an_unbroken_one():
    command = [sys.executable, kill_and_resume.__file__, "--kills", "3", "--kills-per-run", "3", "--nproc", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["kills"] == 3

"""The losses that torchtitan logs, on its own and with `examples/torchtitan_offload.py`, from one seed checkpoint.

    pip install torchtitan==0.2.2
    python -m benchmarks.real_torchtitan [--ranks 2]
    python -m tests.simdevice --module benchmarks.real_torchtitan    # with no GPU

Exits with 1 if the losses differ.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer

EXAMPLES = Path(__file__).parents[1] / "examples"
STEPS = 6
TOLERANCES = {"float32": 2e-5, "bfloat16": 2e-3}  # the log has five decimals
PLAIN = ["--model.name=llama3"]
OFFLOADED = ["--experimental.custom_import=torchtitan_offload", "--model.name=llama3_offloaded"]
OFFLOADED += ["--training.enable_cpu_offload"]


def write_job(folder: Path) -> list[str]:
    """The flags of a job on torchtitan's debug model, whose tokenizer and data this writes."""
    load_tokenizer(None).save_pretrained(folder / "tokenizer")
    (folder / "data").mkdir()
    rows = (json.dumps({"text": f"{number} times {number} is {number**2}."}) for number in range(1000))
    (folder / "data" / "train.jsonl").write_text("\n".join(rows))
    return [
        *("--model.flavor=debugmodel", f"--model.hf_assets_path={folder / 'tokenizer'}"),
        *("--training.dataset=c4_test", f"--training.dataset_path={folder / 'data'}"),
        *("--training.seq_len=64", "--training.local_batch_size=2", f"--training.steps={STEPS}"),
        *("--lr_scheduler.warmup_steps=2", "--metrics.log_freq=1", "--metrics.disable_color_printing"),
        *("--checkpoint.enable", "--debug.seed=0"),
    ]


def run_torchtitan(ranks: int, dump_folder: Path, flags: list[str]) -> list[float]:
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={ranks}", "-m", "torchtitan.train", f"--job.dump_folder={dump_folder}", *flags]
    result = subprocess.run(command, cwd=EXAMPLES, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode:
        sys.exit(result.stdout)
    by_step = dict(re.findall(r"step: +(\d+) +loss: +(\S+)", result.stdout))  # each rank logs every step
    return [float(loss) for loss in by_step.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    ranks, agreed = parser.parse_args().ranks, []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = write_job(folder)
        run_torchtitan(1, folder / "seed", [*job, *PLAIN, "--checkpoint.create_seed_checkpoint"])
        for dtype, tolerance in TOLERANCES.items():
            losses = []
            for name, flags in {"plain": PLAIN, "offloaded": OFFLOADED}.items():
                dump_folder = shutil.copytree(folder / "seed", folder / f"{name}-{dtype}")
                losses.append(
                    run_torchtitan(ranks, dump_folder, [*job, *flags, f"--training.mixed_precision_param={dtype}"])
                )
                print(f"{dtype}, {name}: {losses[-1]}", flush=True)
            gap = max(abs(plain - offloaded) for plain, offloaded in zip(*losses, strict=True))
            print(f"{dtype}: at most {gap:.5f} apart", flush=True)
            agreed.append(len(losses[0]) == STEPS and gap <= tolerance)
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()

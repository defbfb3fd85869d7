"""Host memory of whole steps of real-size models, on the CPU, with random weights and a short sequence.

    python benchmarks/real_size.py [qlora-8b] [compact-1b] [disk-3b] [frozen-3b] [--disk-path FOLDER]

With no GPU, what a device would hold is in host memory too. `disk-3b` needs 30 GiB of free disk, and
`frozen-3b` 6 GiB. That one is then run with its base in memory too, and must give the same losses and norms.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from harness import Measurement, in_new_process, time_steps, trainer_for

from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.training.trainer import StepResult

COMMON = {
    "job.device": "cpu",
    "training.enable_cpu_offload": True,
    "training.local_batch_size": 1,
    "training.seq_len": 64,
    "activation_checkpoint.mode": "full",
}
CASES = {
    "qlora-8b": (12, {"model.flavor": "8B", "lora.enable": True, "lora.quantize_base": "nf4"}),
    "compact-1b": (14, {"model.flavor": "1B", "optimizer.state": "compact"}),
    "disk-3b": (19, {"model.flavor": "3B"}),
    "frozen-3b": (4, {"model.flavor": "3B", "lora.enable": True, "offload.frozen": "disk"}),
}


def measure(values: dict[str, Any]) -> tuple[Measurement, list[StepResult]]:
    results = []
    with trainer_for(values) as trainer:
        return time_steps(
            lambda: (results.append(trainer.step()), trainer.engine.wait()), 1, trainer.world.device
        ), results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--disk-path", default="./outputs")
    args = parser.parse_args()
    Path(args.disk_path).mkdir(parents=True, exist_ok=True)
    for name in args.cases:
        target_gib, values = CASES[name]
        with tempfile.TemporaryDirectory(dir=args.disk_path) as folder:
            disk = {"offload.disk_path": folder} if name.endswith("3b") else {}
            result, steps = in_new_process(measure, COMMON | values | disk)
        peak = f"{result.host_peak_bytes / GIB:.2f} GiB resident at the peak (target: under {target_gib})"
        print(f"{name}: {peak}, {result.step_seconds:.0f} s a step, on the CPU", flush=True)
        if "offload.frozen" in values:
            result, in_memory = in_new_process(measure, COMMON | values | {"offload.frozen": "host"})
            verdict = "the same losses and norms" if steps == in_memory else f"{in_memory}, and not {steps}"
            print(f"  in memory: {result.host_peak_bytes / GIB:.2f} GiB, {result.step_seconds:.0f} s a step, {verdict}")
            if steps != in_memory:
                sys.exit(1)


if __name__ == "__main__":
    main()

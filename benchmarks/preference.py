"""DPO on a real model: the held-out accuracy and margin, and the device's peak beside plain fine-tuning's.

    python benchmarks/preference.py [--peaks] [--section.key value ...]

It trains smollm2_dpo.toml, from the repository's root. `--peaks` needs a GPU, or the simulated device.
"""

import argparse
from typing import Any

from gpu_offload import accelerator_name
from harness import in_new_process, trainer_for

from torchtitan_ext.config.load import load_config
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.machine.device import take_memory_peaks
from torchtitan_ext.machine.sizes import format_size

PLAIN = {"training.dataset": "sft", "data.columns": ["completion=chosen"]}


def held_out_figures(values: dict[str, Any]) -> dict[int, dict[str, float]]:
    with trainer_for(values) as trainer:
        figures = {}
        for step in range(1, trainer.run.total_steps + 1):
            trainer.step()
            if step in (1, trainer.run.total_steps):
                figures[step] = trainer.evaluate()
        return figures


def device_peak_bytes(values: dict[str, Any]) -> int:
    with trainer_for(values) as trainer:
        for _ in range(2):
            trainer.step()
        return take_memory_peaks(trainer.world.device).allocated_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peaks", action="store_true")
    args, overrides = parser.parse_known_args()
    config = load_config("smollm2_dpo.toml", overrides, BUILT_IN)
    values = {key: config[key] for key in config.given_keys - {"job.dump_folder", "dpo.beta"}}
    if args.peaks:
        if in_new_process(accelerator_name) is None:
            parser.exit(1, "--peaks needs an accelerator, and torch finds none.\n")
        dpo, plain = (in_new_process(device_peak_bytes, values | more) for more in ({}, PLAIN))
        print(f"Device peak: {format_size(dpo)} for DPO, {format_size(plain)} for plain, {dpo / plain:.3f} times")
        return
    for step, figures in in_new_process(held_out_figures, values | {"dpo.beta": config["dpo.beta"]}).items():
        print(f"After step {step}:", ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))


if __name__ == "__main__":
    main()

"""The CPU time that it takes to issue a step of Qwen3-30B-A3B with QLoRA, beside `plan`'s time for an RTX 5090.

    python -m tests.stubcuda python benchmarks/host_time_mixture.py [--rounds 5]

It has the real widths, on the stub driver. All 48 blocks would not fit a small host, and each adds the same, so the
time is extrapolated from 2 and 8 of them. It includes the host's update of the adapters.
"""

import argparse
import statistics

import torch
from gpu_mixture import mixture_trainer
from harness import in_new_process
from host_time import WARM_UP_STEPS, cpu_seconds
from replay import described

from torchtitan_ext.config.load import find_config, load_config
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.machine.collector import paused_gc
from torchtitan_ext.planner.known_models import model_to_plan
from torchtitan_ext.planner.speed.step_time import estimate_step_time
from torchtitan_ext.planner.workload import Workload

CONFIG, CARD, TARGET = "qwen3_30b_a3b_qlora_1x8gb", "RTX 5090", 0.5
FEW, MORE = 2, 8


def issue_seconds(values: dict, blocks: int, rounds: int) -> float:
    torch.set_num_threads(1)
    with mixture_trainer(values, num_hidden_layers=blocks) as trainer, paused_gc():
        return statistics.median([cpu_seconds(trainer.step) for _ in range(WARM_UP_STEPS + rounds)][WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, config, machine = (
        parser.parse_args().rounds,
        load_config(find_config(CONFIG), [], BUILT_IN),
        described(CARD),
    )
    model = model_to_plan(config)
    predicted = estimate_step_time(Workload(config, model, 1).on(machine), machine, machine.speeds()).seconds
    values = {key: config[key] for key in config.given_keys if key.startswith(("training.", "lora.", "activation_"))}
    few, more = (in_new_process(issue_seconds, values, blocks, rounds) for blocks in (FEW, MORE))
    seconds = more + (model.n_layers - MORE) * (more - few) / (MORE - FEW)
    print(f"The host: {seconds:.2f} s. Predicted for the {CARD}: {predicted:.2f} s.", end=" ")
    print(f"Ratio: {seconds / predicted:.2f}, for a target of {TARGET}.")


if __name__ == "__main__":
    main()

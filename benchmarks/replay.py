"""Replays the trainer's traced steps on a model of a card. The times are predictions, and need no GPU.

    python benchmarks/replay.py [--only bus | plan | CONFIG ...] [--layers N] [--whole-copies] [--matmul-share 0.6]

The card runs one kernel at a time, as fast as its arithmetic or its memory allows. It has one copy engine each way,
which serves all streams first come, first served. The host takes a fixed time for each launch. The rates are `plan`'s.

The first table compares 8B steps with the same on a bus where no copy waits for another stream's. The second compares
`plan`'s time for each shipped config with its replay. `--whole-copies` shows what cutting them into slices gains.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from replay_clock import Command, end_times
from replay_recording import Recorder, Tape

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.load import config_from_values, find_config, load_config, with_values
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.machine import bus
from torchtitan_ext.planner import machine as machines
from torchtitan_ext.planner.known_models import model_to_plan
from torchtitan_ext.planner.machine import Machine, describe_machine
from torchtitan_ext.planner.memory.extrapolation import traced_settings
from torchtitan_ext.planner.memory.timeline import Job
from torchtitan_ext.planner.speed.step_time import KERNEL_START_SECONDS, LAUNCH_SECONDS, estimate_step_time
from torchtitan_ext.planner.workload import Workload

LLAMA_8B = {"model.flavor": "8B", "training.local_batch_size": 1, "training.seq_len": 2048}
LLAMA_8B |= {"training.enable_cpu_offload": True, "activation_checkpoint.mode": "full"}
METHODS = {"LoRA": {"lora.enable": True, "lora.rank": 16}, "Full": {}}
CARDS = ("RTX 4090", "H100")

# The card, and how many.
SHIPPED = {
    "llama3_8b_2x48gb": ("RTX A6000", 2),
    "llama3_8b_1x24gb": ("RTX 4090", 1),
    "llama3_8b_128k_1x24gb": ("RTX 4090", 1),
    "llama2_7b_alpaca_1x80gb": ("H100", 1),
    "llama3_70b_qlora_1x24gb": ("RTX 4090", 1),
    "llama3_70b_qlora_2x40gb": ("A100 40GB", 2),
    "llama3_70b_lora_2x24gb": ("RTX 3090", 2),
    "llama3_70b_4x24gb": ("RTX 4090", 4),
    "llama3_405b_qlora_1x24gb": ("RTX 4090", 1),
    "llama2_70b_lora_8x80gb": ("A100", 8),
    "codellama_34b_lora_8x24gb": ("A10G", 8),
    "qwen3_8b_1x24gb": ("RTX 4090", 1),
    "qwen3_32b_qlora_1x24gb": ("RTX 4090", 1),
    "gemma3_27b_qlora_1x24gb": ("RTX 3090", 1),
    "qwen2_5_72b_lora_2x24gb": ("RTX 4090", 2),
    "qwen3_30b_a3b_qlora_1x8gb": ("RTX 5090", 1),
    "qwen3_30b_a3b_1x24gb": ("RTX 4090", 1),
    "qwen3_235b_a22b_qlora_1x24gb": ("RTX 4090", 1),
}

COPY_START_SECONDS = 10e-6


def workload(config: Config, machine: Machine, layers: int | None) -> Workload:
    model = model_to_plan(config)
    config = with_values(config, {"checkpoint.enable": False, "validation.enable": False})
    return Workload(config, replace(model, n_layers=layers or model.n_layers), machine.ranks).on(machine)


def record(recorder: Recorder, work: Workload) -> Tape:
    """The last step is a steady one: it pays for the update before it, whose guesses are corrected from the third."""
    update = {"update": "during_backward" if work.updates_early else "after_backward"}
    settings = traced_settings(work.config, **(update if work.strategy.offloads_fast else {}))
    job = Job(settings, work.model, work.geometry, rank=0, on_gpu=True, has_float8=False)
    return recorder.record(job, steps=4 if work.updates_early else 2)


def step_seconds(tape: Tape, machine: Machine, without_queue: tuple[str, ...] = ()) -> float:
    speeds = machine.speeds()
    per_second = {
        "launches": 1 / LAUNCH_SECONDS,
        "kernels": speeds.memory_bytes_per_second,
        **dict.fromkeys(("uploads", "downloads", "collectives"), speeds.bus_bytes_per_second),
        "update": speeds.host_update_parameters_per_second / machine.local_ranks,
        "disk": speeds.disk_bytes_per_second / machine.local_ranks,
    }
    start = {"kernels": KERNEL_START_SECONDS, "uploads": COPY_START_SECONDS, "downloads": COPY_START_SECONDS}

    def seconds_of(command: Command) -> float:
        if command.server is None:
            return 0
        work = max(command.size / per_second[command.server], command.flops / speeds.matmul_flops)
        return start.get(command.server, 0) + work

    ends = end_times(tape.commands, seconds_of, without_queue)
    return ends[tape.step_ends[-1]] - ends[tape.step_ends[-2]]


def described(card: str, count: int = 1) -> Machine:
    return describe_machine("auto", count, card)


def bus_rows(recorder: Recorder, layers: int | None) -> Iterator[dict[str, Any]]:
    for method, values in METHODS.items():
        for micro_batches in (4, 8):
            accumulating = {"training.gradient_accumulation_steps": micro_batches}
            config = config_from_values(LLAMA_8B | values | accumulating, BUILT_IN)
            tape = record(recorder, workload(config, described(CARDS[0]), layers))
            for card in CARDS:
                machine = described(card)
                yield {
                    "job": f"{method}, {micro_batches} x 2,048",
                    "card": card,
                    "seconds": step_seconds(tape, machine),
                    "other_seconds": step_seconds(tape, machine, ("uploads", "downloads")),
                }


def plan_rows(recorder: Recorder, names: list[str], layers: int | None) -> Iterator[dict[str, Any]]:
    for name in names:
        machine = described(*SHIPPED[name])
        work = workload(load_config(find_config(name), [], BUILT_IN), machine, layers)
        yield {
            "job": name,
            "card": "{1} x {0}".format(*SHIPPED[name]),
            "seconds": estimate_step_time(work, machine, machine.speeds()).seconds,
            "other_seconds": step_seconds(record(recorder, work), machine),
        }


def print_table(ours: str, other: str, rows: Iterator[dict[str, Any]]) -> None:
    print(f"\n| Job | Card | {ours}, s | {other}, s | Difference |\n|---|---|--:|--:|--:|")
    for row in rows:
        seconds = (
            f"{row['seconds']:.2f} | {row['other_seconds']:.2f} | {row['seconds'] / row['other_seconds'] - 1:+.1%}"
        )
        print(f"| {row['job']} | {row['card']} | {seconds} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=["bus", "plan", *SHIPPED], default=["bus", "plan"], metavar="NAME")
    parser.add_argument("--layers", type=int, help="blocks to trace, in place of all")
    parser.add_argument("--whole-copies", action="store_true")
    parser.add_argument("--matmul-share", type=float, help="of the data sheet's rate, in place of `plan`'s")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.matmul_share:
        machines.MATMUL_EFFICIENCY = args.matmul_share
    if args.whole_copies:
        bus.SLICE_BYTES = 2**62

    recorder, names = Recorder(), [name for name in SHIPPED if {name, "plan"} & set(args.only)]
    on_the_bus = bus_rows(recorder, args.layers) if "bus" in args.only else iter(())
    planned = plan_rows(recorder, names, args.layers)
    if args.json:
        print(json.dumps({"bus": list(on_the_bus), "plan": list(planned)}))
        return
    if "bus" in args.only:
        print_table("The replay", "With no queue", on_the_bus)
    if names:
        print_table("`plan`", "The replay", planned)


if __name__ == "__main__":
    main()

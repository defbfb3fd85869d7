"""Tokens per second and memory peaks on one GPU: no offload, the stock engine and ours, and LoRA beside PEFT.

    python benchmarks/gpu_offload.py [--json] [--tiny]

It is sized for an 80 GB card and 128 GiB of host memory. Weights are random, and every arm recomputes every block.
`--tiny` only shows that the arms run; its figures mean nothing.
"""

import argparse
import json
import os
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from typing import Any

import torch
from gpu_peers import transformers_with_peft
from harness import TIMED_STEPS, Measurement, in_new_process, time_steps, trainer_for
from rich.console import Console
from rich.table import Table

from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.device import capacity_bytes, device_name, select_device
from torchtitan_ext.machine.sizes import GIB

COMMON = {"training.local_batch_size": 1, "training.seq_len": 8192, "activation_checkpoint.mode": "full"}
TINY = {"model.dim": 32, "model.n_layers": 3, "model.n_heads": 2, "model.n_kv_heads": 1, "model.ffn_dim": 64}
TINY |= {"model.vocab_size": 320, "training.seq_len": 16}
OFFLOAD = {"training.enable_cpu_offload": True}
ENGINES = {"no offload": {}, "stock": OFFLOAD | {"offload.engine": "stock"}, "ours": OFFLOAD}


def ours(values: dict[str, Any], cap_bytes: int | None = None) -> Measurement:
    device = select_device("auto", 0)
    if cap_bytes and device.type == "cuda":
        torch.cuda.set_per_process_memory_fraction(min(1.0, cap_bytes / capacity_bytes(device)))
    with trainer_for(values) as trainer:
        is_early = "during_backward" in trainer.run.built.policies.decisions.values()
        return time_steps(trainer.step, TIMED_STEPS, device, warm_up_steps=1 + is_early)


def ours_in_24_gib(values: dict[str, Any]) -> Measurement:
    return ours(values, cap_bytes=23 * GIB)  # the CUDA context takes the rest


def arms() -> list[tuple[str, str, int, Callable[..., Measurement], dict[str, Any]]]:
    """Model, arm, micro-batches, and how to run it."""
    return [
        *(("3B", name, count, ours, values) for count in (1, 4) for name, values in ENGINES.items()),
        ("8B", "ours, in 24 GiB", 4, ours_in_24_gib, OFFLOAD | {"offload.resident_layers": 2}),
        ("3B", "LoRA, ours", 1, ours, {"lora.enable": True}),
        ("3B", "LoRA, transformers + PEFT", 1, transformers_with_peft, {"lora.enable": True}),
    ]


def accelerator_name() -> str | None:
    return device_name(select_device("auto", 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args()
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if (device := in_new_process(accelerator_name)) is None:
        parser.exit(1, "This benchmark needs an accelerator, and torch finds none.\n")

    rows, speeds = [], {}
    for flavor, name, count, run, values in arms():
        values = COMMON | values | {"model.flavor": flavor, "training.gradient_accumulation_steps": count}
        values |= TINY if args.tiny else {}
        row = {"model": flavor, "arm": name, "tokens_per_step": count * values["training.seq_len"]}
        try:
            measured = in_new_process(run, values)
        except (UserError, torch.OutOfMemoryError, BrokenProcessPool) as error:  # one arm too large spoils no other
            row["error"] = str(error).splitlines()[0]
        else:
            speeds[name, count] = row["tokens_per_step"] / measured.step_seconds
            row |= asdict(measured) | {"tokens_per_second": speeds[name, count]}
        rows.append(row)
    pairs = {
        "ours / stock (target 3)": (("ours", 4), ("stock", 4)),
        "ours / no offload (target 0.85)": (("ours", 4), ("no offload", 4)),
        "LoRA, ours / PEFT": (("LoRA, ours", 1), ("LoRA, transformers + PEFT", 1)),
    }
    ratios = {name: speeds[own] / speeds[peer] for name, (own, peer) in pairs.items() if {own, peer} <= speeds.keys()}
    if args.json:
        print(json.dumps({"device": device, "rows": rows, "ratios": ratios}))
        return
    table = Table("model", "arm", "tokens / step", "tokens / s", "device GiB", "host GiB", title=device)
    for row in rows:
        figures = [row["error"]] if "error" in row else [f"{row['tokens_per_second']:,.0f}"]
        figures += [f"{row[peak] / GIB:.1f}" for peak in ("device_peak_bytes", "host_peak_bytes") if peak in row]
        table.add_row(row["model"], row["arm"], f"{row['tokens_per_step']:,}", *figures)
    Console().print(table, *(f"{name}: {ratio:.2f}" for name, ratio in ratios.items()), sep="\n")


if __name__ == "__main__":
    main()

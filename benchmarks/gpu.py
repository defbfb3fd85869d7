"""Speed on one GPU, as Markdown: whole steps beside the peers that are installed, and then each kernel.

    python benchmarks/gpu.py [--json] [--tiny] [--minutes 30] [--only WORD ...]

It is sized for an 80 GB card and 128 GiB of host memory. The peers are transformers, peft, liger-kernel, bitsandbytes
and deepspeed. Weights are random, and every arm recomputes every block. Each row has a process and a time limit of its
own, and is printed as it ends. `--only LoRA kernels` runs the jobs whose names have such a word, so that a short
loan of a card can take the table in parts. `--tiny` only shows that the rows run; its figures mean nothing.
"""

import argparse
import json
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from typing import Any

import gpu_kernels
from gpu_mixture import mixture_with_peft, our_mixture
from gpu_offload import OFFLOAD, TINY, accelerator_name, ours
from gpu_peers import HAS_LIGER, deepspeed_offload, transformers_with_offload_model, transformers_with_peft
from harness import Measurement, in_new_process

from torchtitan_ext.machine.sizes import GIB

STEP_LIMIT_SECONDS, KERNEL_LIMIT_SECONDS = 240, 40
KERNELS = "kernels"
SHARE_FOR_STEPS = 0.85  # of the whole time, so that the kernels get their turn


@dataclass(frozen=True)
class Arm:
    name: str
    run: Callable[[dict[str, Any]], Measurement] = ours
    values: dict[str, Any] = field(default_factory=dict)
    target: float | None = None  # for our speed over this one's
    needs: tuple[str, ...] = ()


def jobs() -> dict[str, tuple[dict[str, Any], list[Arm]]]:
    """The first arm of each job is ours. The jobs that hold the most targets come first, in case time runs out."""
    lora = {"model.flavor": "8B", "lora.enable": True, "lora.rank": 16}
    lora |= {"training.local_batch_size": 2, "training.seq_len": 2048}
    full = {"model.flavor": "3B", "training.local_batch_size": 1, "training.seq_len": 8192}
    full |= {"training.gradient_accumulation_steps": 4}
    liger, target = (" + Liger", 1.3) if HAS_LIGER else (" (no Liger)", None)
    peft, deepspeed = (partial(peer, liger=HAS_LIGER) for peer in (transformers_with_peft, deepspeed_offload))
    return {
        "3B in full, 4 x 8,192": (
            full,
            [
                Arm("ours, all offloaded", values=OFFLOAD),
                Arm("the stock engine, offloaded", values=OFFLOAD | {"offload.engine": "stock"}, target=3),
                Arm("ours, no offload", target=0.85),
                Arm(f"DeepSpeed ZeRO-Offload{liger}", deepspeed, target=2, needs=("deepspeed", "transformers")),
            ],
        ),
        "8B LoRA, 2 x 2,048": (
            lora,
            [Arm("ours"), Arm(f"transformers + PEFT{liger}", peft, target=target, needs=("peft",))],
        ),
        "8B QLoRA, 2 x 2,048": (
            lora | {"lora.quantize_base": "nf4"},
            [
                Arm("ours"),
                Arm(f"transformers + PEFT + bitsandbytes{liger}", peft, target=target, needs=("peft", "bitsandbytes")),
            ],
        ),
        "Qwen3-30B-A3B QLoRA, 4 x 4,096": (
            {"lora.enable": True, "lora.rank": 16, "lora.expert_rank": 2, "lora.quantize_base": "nf4"}
            | {"training.local_batch_size": 2, "training.gradient_accumulation_steps": 2, "training.seq_len": 4096},
            [
                Arm("ours, offloaded", our_mixture, OFFLOAD),
                Arm("transformers + PEFT, in bf16", mixture_with_peft, target=3, needs=("peft",)),
                Arm("ours, no offload", our_mixture, target=0.9),
            ],
        ),
        "3B in full, 2 x 8,192": (
            full | {"training.gradient_accumulation_steps": 2},
            [
                Arm("ours, all offloaded, during_backward", values=OFFLOAD | {"offload.update": "during_backward"}),
                Arm("ours, no offload", target=0.9),
                Arm("ours, all offloaded, after_backward", values=OFFLOAD | {"offload.update": "after_backward"}),
            ],
        ),
        "transformers' 3B in full, 2 x 2,048": (
            {"model.flavor": "3B", "training.local_batch_size": 2, "training.seq_len": 2048},
            [
                Arm(
                    f"offload_model{liger}",
                    partial(transformers_with_offload_model, liger=HAS_LIGER),
                    needs=("transformers",),
                ),
                Arm(f"DeepSpeed ZeRO-Offload{liger}", deepspeed, target=2, needs=("deepspeed", "transformers")),
            ],
        ),
    }


def attempt(limit_seconds: float, deadline: float, function: Callable[..., Any], *args: Any) -> Any:
    """The result, or in words why there is none."""
    if (seconds := min(limit_seconds, deadline - time.monotonic())) < 1:
        return "not run: out of time"
    try:
        return in_new_process(function, *args, timeout_seconds=seconds)
    except Exception as error:
        return f"failed: {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def step_rows(chosen: list[str], tiny: bool, deadline: float) -> Iterator[dict[str, Any]]:
    for job in chosen:
        shared, arms = jobs()[job]
        shared = shared | {"activation_checkpoint.mode": "full"} | (TINY if tiny else {})
        sequences = shared["training.local_batch_size"] * shared.get("training.gradient_accumulation_steps", 1)
        our_seconds = None
        for arm in arms:
            row = {"job": job, "arm": arm.name, "target": arm.target}
            if missing := [module for module in arm.needs if find_spec(module) is None]:
                yield row | {"error": f"not installed: {', '.join(missing)}"}
            elif isinstance(measured := attempt(STEP_LIMIT_SECONDS, deadline, arm.run, shared | arm.values), str):
                yield row | {"error": measured}
            else:
                our_seconds = measured.step_seconds if arm is arms[0] else our_seconds
                yield row | {
                    "tokens_per_second": sequences * shared["training.seq_len"] / measured.step_seconds,
                    "ours_over_this": our_seconds and measured.step_seconds / our_seconds,
                    "device_peak_bytes": measured.device_peak_bytes,
                }


def kernel_rows(tiny: bool, deadline: float) -> Iterator[dict[str, Any]]:
    sizes = gpu_kernels.TINY_SIZES if tiny else gpu_kernels.FULL_SIZES
    for name in gpu_kernels.JOBS:
        row = attempt(KERNEL_LIMIT_SECONDS, deadline, gpu_kernels.time_kernel, name, sizes)
        yield {"kernel": name, "ours": row} if isinstance(row, str) else row


def step_cells(row: dict[str, Any]) -> list[str]:
    target = f"{row['target']:g}" if row["target"] else ""
    if "error" in row:
        return [row["job"], row["arm"], row["error"], "", target, ""]
    ratio = row["ours_over_this"]
    verdict = "" if not (target and ratio) else ", met" if ratio >= row["target"] else ", **missed**"
    speed, memory = f"{row['tokens_per_second']:,.0f}", f"{row['device_peak_bytes'] / GIB:.1f}"
    return [row["job"], row["arm"], speed, f"{ratio:.2f}" if ratio else "", target + verdict, memory]


def kernel_cells(row: dict[str, Any]) -> list[str]:
    ours_works = isinstance(row["ours"], float)

    def cell(side: str) -> str:
        if not isinstance(seconds := row.get(side, ""), float):
            return seconds
        ratio = f" ({seconds / row['ours']:.2f}x)" if ours_works and side != "ours" else ""
        return f"{seconds * 1e3:.3f}{ratio}" + (", with the host's time" if side in row["waited_for_host"] else "")

    rate = f"{row['moved_bytes'] / row['ours'] / 1e9:,.0f}" if ours_works and row["moved_bytes"] else ""
    peer = f"{row['peer_module']}: {cell('peer') or 'not installed'}" if row.get("peer_module") else ""
    return [row["kernel"], cell("ours"), rate, cell("reference"), peer]


def print_table(header: list[str], rows: Iterator[list[str]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for cells in rows:
        print(f"| {' | '.join(cell.replace('|', '/') for cell in cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--minutes", type=float, default=30, help="after which the rows that are left are not run")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="of a job's name, or `kernels`")
    args, started = parser.parse_args(), time.monotonic()
    chosen = [name for name in (*jobs(), KERNELS) if any(word in name for word in args.only)]
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join((*jobs(), KERNELS))}")
    os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if (device := in_new_process(accelerator_name)) is None:
        parser.exit(1, "This benchmark needs an accelerator, and torch finds none.\n")

    seconds, has_kernels = args.minutes * 60, KERNELS in chosen
    step_seconds = SHARE_FOR_STEPS * seconds if has_kernels else seconds
    steps = step_rows([name for name in chosen if name != KERNELS], args.tiny, deadline=started + step_seconds)
    kernels = kernel_rows(args.tiny, deadline=started + seconds) if has_kernels else iter(())
    if args.json:
        print(json.dumps({"device": device, "steps": list(steps), "kernels": list(kernels)}))
        return
    print(f"On one {device}.")
    print_table(["Job", "Arm", "Tokens / s", "Ours / this", "Target", "Device GiB"], map(step_cells, steps))
    print_table(["Kernel", "Ours, ms", "GB/s", "Reference, ms", "Peer, ms"], map(kernel_cells, kernels))


if __name__ == "__main__":
    main()

"""Counts, not timings: the kernels that one Llama 3 8B step launches, and the bytes that they move on the device.

    python benchmarks/step_traffic.py [--backend reference] [--layers N] [--json]

It traces the trainer's own step on one rank, as `plan` does, so it needs no GPU. Every block is recomputed, and
adapters have rank 16. Each operator counts as one launch that reads its inputs and writes its results once. Copies over
the bus are counted apart.
"""

import argparse
import json
from collections import Counter
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torchtitan_ext.config.load import config_from_values
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.parallel.geometry import Geometry
from torchtitan_ext.planner.known_models import model_to_plan
from torchtitan_ext.planner.memory.timeline import Job
from torchtitan_ext.planner.tracing.dry_run import DryRun
from torchtitan_ext.planner.tracing.internals import DEVICE_TYPE, Tracing

LORA = {"lora.enable": True, "lora.rank": 16}
METHODS = {"Full": {}, "LoRA": LORA, "QLoRA": LORA | {"lora.quantize_base": "nf4"}}

# Method, sequences, tokens and micro-batches; then the most GB between the matmuls, and launches, that it may take.
BUDGETS = {
    ("Full", 4, 2048, 1): (298, 4_144),
    ("Full", 1, 2048, 16): (881, 31_144),
    ("LoRA", 2, 2048, 1): (99, 9_104),
    ("QLoRA", 2, 2048, 1): (148, 9_744),
    ("QLoRA", 1, 1024, 4): (298, 28_176),
}
OFFLOADED_BUDGETS = BUDGETS | {("QLoRA", 1, 1024, 4): (160, 28_176)}

MATMULS = {"mm", "addmm", "addmm_", "add_product", "grouped_matmul", "add_grouped_product"}
NO_KERNEL = {"_unsafe_view", "detach", "is_pinned", "_pin_memory", "record_stream"}
OVERWRITING = {"copy_", "zero_", "fill_"}
LOOKUPS = {"embedding", "index", "gather"}  # they read only what they return


def device_bytes(*values: Any) -> int:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.device.type == DEVICE_TYPE)
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Counting(Tracing):
    totals: ClassVar[Counter[str]] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = super().__torch_dispatch__(func, types, args, kwargs)
        if results is not NotImplemented and func not in self._opened and self.ledger.moment.phase != "load":
            name = func.overloadpacket.__name__
            if not (func.is_view or "empty" in name or name in NO_KERNEL) and device_bytes(args, results):
                self.count_launch(func, args, results)
        return results

    def count_launch(self, func: Any, args: Any, results: Any) -> None:
        name = func.overloadpacket.__name__
        if crossing := self.bus_bytes(name, args, results):
            self.totals.update(bus_bytes=crossing, bus_copies=1)
            return
        self.totals["launches"] += 1
        if name not in MATMULS and "attention" not in name:
            self.totals["adam_bytes" if "adam" in name else "between_bytes"] += self.moved_bytes(func, args, results)

    @staticmethod
    def bus_bytes(name: str, args: Any, results: Any) -> int:
        if name not in ("copy_", "_to_copy") or (source := args[name == "copy_"]).device == results.device:
            return 0
        return device_bytes(source, results)

    @staticmethod
    def moved_bytes(func: Any, args: Any, results: Any) -> int:
        name = func.overloadpacket.__name__
        if results is None:  # one of ours, which writes some of its arguments
            results = [value for value, spec in zip(args, func._schema.arguments, strict=False) if spec.is_write]
        return device_bytes(results if name in LOOKUPS else args[1:] if name in OVERWRITING else args, results)


def count_step(dry_run: DryRun, values: dict[str, Any], micro_batches: int, layers: int | None) -> dict[str, int]:
    config = config_from_values(values | {"training.gradient_accumulation_steps": micro_batches}, BUILT_IN)
    model = model_to_plan(config)
    model = replace(model, n_layers=layers or model.n_layers)
    Counting.totals.clear()
    dry_run.trace(Job(json.dumps(values), model, Geometry.of(config, model, 1), 0, on_gpu=True, has_float8=False))
    return {
        name: Counting.totals[name] for name in ("between_bytes", "launches", "adam_bytes", "bus_bytes", "bus_copies")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backend", default="auto", choices=["auto", "reference"])
    parser.add_argument("--layers", type=int, help="blocks to trace, in place of 32")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)

    dry_run, rows = DryRun(Counting), []
    for job in BUDGETS:
        method, sequences, tokens, micro_batches = job
        for offload, budgets in ((False, BUDGETS), (True, OFFLOADED_BUDGETS)):
            values = METHODS[method] | {
                "model.flavor": "8B",
                "training.local_batch_size": sequences,
                "training.seq_len": tokens,
                "training.enable_cpu_offload": offload,
                "activation_checkpoint.mode": "full",
                "kernels.backend": args.backend,
            }
            rows.append(
                {"job": f"{method}, {sequences} x {tokens:,} x {micro_batches}", "offload": offload}
                | count_step(dry_run, values, micro_batches, args.layers)
                | {"budget_bytes": budgets[job][0] * 10**9, "budget_launches": budgets[job][1]}
            )
    if args.json:
        print(json.dumps({"rows": rows}))
        return
    print("| Job (sequences x tokens x micro-batches) | Offload | GB between matmuls (budget) | Launches (budget) | Bus copies | GB in Adam |")  # noqa: E501 # fmt: skip
    print("|---|---|--:|--:|--:|--:|")
    for row in rows:
        between = f"{row['between_bytes'] / 1e9:,.0f} ({row['budget_bytes'] / 1e9:.0f})"
        launches = f"{row['launches']:,} ({row['budget_launches']:,})"
        cells = row["job"], "yes" if row["offload"] else "no", between, launches
        cells += f"{row['bus_copies']:,}", f"{row['adam_bytes'] / 1e9:.0f}"
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

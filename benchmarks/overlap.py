"""How much of the host's update hides behind the device's work, with no GPU: a sleep stands for that work.

    python benchmarks/overlap.py [--json] [--tiny] [--rounds 5]

The engine, its threads and its kernels are the real ones, on a model in Llama 3 8B's proportions. Both modes update on
one thread, so that the other core is free to sleep on time. U is a mode's update with nothing to hide behind, and the
device's F + B is set to a multiple of `during_backward`'s. The best that a step can do is max(F + B, U).
"""

import argparse
import json
import os
import statistics
import time
from contextlib import ExitStack
from itertools import pairwise
from unittest.mock import patch

import torch
from harness import trainer_for

from torchtitan_ext.engine.fast.engine import FastEngine
from torchtitan_ext.engine.fast.unit_state import UnitState

MODES = ("during_backward", "after_backward")
SIZES = {"model.dim": 768, "model.n_heads": 6, "model.n_kv_heads": 2, "model.ffn_dim": 2688, "model.vocab_size": 24000}
TINY = {"model.dim": 32, "model.n_heads": 2, "model.n_kv_heads": 1, "model.ffn_dim": 64, "model.vocab_size": 320}
COMMON = {"job.device": "cpu", "training.enable_cpu_offload": True, "model.n_layers": 32}
FORWARD_SHARE = 1 / 4  # of F + B, with every block recomputed
TIMED_STEPS = 3
UPDATE_OVER_DEVICE = (0.5, 0.75, 1, 1.5, 2)


class Device:
    """Works by the clock, so that a late wake-up is not added to its work, as it would not be on a GPU."""

    def __init__(self) -> None:
        self._busy_until = time.perf_counter()

    def work(self, seconds: float, waited_seconds: float) -> None:
        self._busy_until += waited_seconds + seconds
        time.sleep(max(0, self._busy_until - time.perf_counter()))


def step(engine: FastEngine, device_seconds: float) -> None:
    """The calls that a real step makes, in their order. The embedding is a lookup, which takes no time."""
    embedding, *others = engine.states
    shares = {embedding: 0} | {state: state.numel / sum(each.numel for each in others) for state in others}
    engine.begin_step(1e-5, may_guess=True)
    device = Device()
    for state in engine.states:
        waited = engine.waited_seconds
        engine.host.await_unit(state)
        device.work(device_seconds * FORWARD_SHARE * shares[state], engine.waited_seconds - waited)
    for state in reversed(engine.states):
        device.work(device_seconds * (1 - FORWARD_SHARE) * shares[state], 0)
        waited = engine.waited_seconds
        engine.host.make_room(state)
        device.work(0, engine.waited_seconds - waited)
        engine.host.on_its_way(state, torch.cpu.Event())
    engine.update(1e-5, gradient_scale=0.5 + 0.05 * (engine.updates_done % 3))


def step_seconds(engine: FastEngine, device_seconds: float) -> float:
    """In the steady state, where each step pays for what the one before left unfinished."""
    ends = []
    for _ in range(2 + TIMED_STEPS):
        step(engine, device_seconds)
        ends.append(time.perf_counter())
    engine.host.await_all()
    return statistics.median(later - earlier for earlier, later in pairwise(ends[1:]))


def share_updated_early(engine: FastEngine) -> float:
    """Of the parameters, in a step of this benchmark."""
    with patch.object(UnitState, "update", autospec=True, side_effect=UnitState.update) as plain_update:
        step(engine, 0)
        engine.host.await_all()
    late = sum(chunk.stop - chunk.start for _, chunk, _ in (call.args for call in plain_update.call_args_list))
    return 1 - late / sum(state.numel for state in engine.states)


def measure_once(engines: dict[str, FastEngine], update_over_device: float) -> dict[str, float]:
    row = {"update_over_device": update_over_device}
    for mode, engine in engines.items():
        update = row[f"{mode}_update_seconds"] = step_seconds(engine, 0)
        device = row.setdefault("device_seconds", update / update_over_device)
        row[f"{mode}_seconds"] = step_seconds(engine, device)
        row[f"{mode}_over_best"] = row[f"{mode}_seconds"] / max(device, update)
        row[f"{mode}_early_share"] = share_updated_early(engine)
    return row


def measure(sizes: dict[str, int], rounds: int) -> list[dict[str, float]]:
    """Each figure is its median over the rounds, since the machine's load moves U."""
    engines = {}
    with ExitStack() as stack:
        for mode in MODES:
            engine = engines[mode] = stack.enter_context(trainer_for(COMMON | sizes | {"offload.update": mode})).engine
            for gradient in (*(state.gradient for state in engine.states), *engine.host.spares):
                gradient.normal_(std=1e-3)
        measured = [[measure_once(engines, ratio) for ratio in UPDATE_OVER_DEVICE] for _ in range(rounds)]
    by_ratio = zip(*measured, strict=True)
    return [{name: statistics.median(row[name] for row in rows) for name in rows[0]} for rows in by_ratio]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--tiny", action="store_true", help="only show that it runs")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    rows = measure(TINY if args.tiny else SIZES, args.rounds)
    if args.json:
        print(json.dumps({"rows": rows}))
        return
    print("On the CPU, in seconds. In brackets: the step over max(F + B, U), whose target is 1.15 during backward.\n")
    print(f"| U / (F + B) | F + B | {' | '.join(f'U | `{mode}`' for mode in MODES)} |\n{'|--:' * 6}|")
    for row in rows:
        cells = [f"{row['update_over_device']:g}", f"{row['device_seconds']:.2f}"]
        for mode in MODES:
            cells += [
                f"{row[f'{mode}_update_seconds']:.2f}",
                f"{row[f'{mode}_seconds']:.2f} ({row[f'{mode}_over_best']:.2f})",
            ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

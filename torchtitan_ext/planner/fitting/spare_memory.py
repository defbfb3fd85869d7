"""The last part of `fit`: memory that a plan leaves spare is spent on recomputing less. Imports no torch.

These options would multiply the candidates, and each only adds memory to a plan. So they are tried on the best one.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product

from torchtitan_ext.engine.storage import Held
from torchtitan_ext.errors import UserError
from torchtitan_ext.planner.fitting.candidates import Choices
from torchtitan_ext.planner.plan import Plan
from torchtitan_ext.planner.speed.step_time import WORTHWHILE, estimate_step_time
from torchtitan_ext.planner.workload import Workload

_MAX_TRIALS = 3
_SHARES_OF_RESIDENT_LAYERS = (1, 1 / 2, 0)  # a block's activations may be the better use of their memory


def spend_spare_memory(start: Plan, seconds_to_beat: float, trace: Callable[[Workload], Plan]) -> Plan:
    """The most frugal of the fastest variants of `start` that fit, or else `start`."""
    speeds = start.machine.speeds()
    seconds = {work: estimate_step_time(work, start.machine, speeds).seconds for work in _variants(start.work)}
    # What a trace adds for each byte that the lower bound adds. It is learned from those that do not fit.
    surcharge = Held(device=1, host=1)
    for _ in range(_MAX_TRIALS):
        rooms = {work: _likely_room(work, start, surcharge) for work in seconds if seconds[work] < seconds_to_beat}
        if not (likely := [work for work, room in rooms.items() if room >= 0]):
            break
        nearly_the_least = min(seconds[work] for work in likely) / WORTHWHILE
        work = max((work for work in likely if seconds[work] <= nearly_the_least), key=rooms.__getitem__)
        if (tried := trace(work)).fits:
            return tried
        del seconds[work]
        added, traced = _added(work, start), _added_in_trace(tried, start)
        surcharge = Held(
            device=max(surcharge.device, traced.device / added.device if added.device > 0 else 1),
            host=max(surcharge.host, traced.host / added.host if added.host > 0 else 1),
        )
    return start


def _variants(work: Workload) -> Iterator[Workload]:
    strategy, n_layers = work.strategy, work.model.n_layers
    ways: list[Choices] = [{}]
    if work.blocks_keeping["input"]:
        ways.append({"keeps_attention": True})
    if work.per_gather > 1 and not strategy.offloads_activations:
        ways.append({"recompute": "selective", "recompute_choice": "op"})
    if strategy.offloads_fast and strategy.update == "after_backward":
        ways += [way | {"update": "auto"} for way in ways]
    residents = {int(work.resident_layers * share) for share in _SHARES_OF_RESIDENT_LAYERS}
    kept = {0} if work.blocks_keeping["everything"] == n_layers else {*range(0, n_layers, max(1, n_layers // 16))}
    for way, resident_layers, kept_layers in product(ways, sorted(residents), sorted(kept)):
        with suppress(UserError):
            yield work.with_strategy(**way, resident_layers=resident_layers, kept_layers=kept_layers)


def _added(work: Workload, start: Plan) -> Held:
    """By the lower bound, on one GPU and on the host."""
    added, machine = work.floor + start.work.floor * -1, start.machine
    if machine.gpu is None:
        return Held(host=(added.host + added.device) * machine.local_ranks)
    return Held(added.device, added.host * machine.local_ranks)


def _added_in_trace(plan: Plan, start: Plan) -> Held:
    return Held(plan.device.peak_bytes - start.device.peak_bytes, plan.host.peak_bytes - start.host.peak_bytes)


def _likely_room(work: Workload, start: Plan, surcharge: Held) -> float:
    """The share that would be spare, of the memory that is the fuller."""
    added = _added(work, start)
    memories = (start.device, added.device * surcharge.device), (start.host, added.host * surcharge.host)
    return min(
        (memory.spare_bytes - more) / memory.capacity_bytes for memory, more in memories if memory.capacity_bytes
    )

"""An estimate of the step's time, from counts of arithmetic and of bytes moved. Imports no torch.

It ranks settings and finds the bottleneck. It agrees with benchmarks/replay.py, but no step on a GPU has calibrated it.
"""

from dataclasses import dataclass

from torchtitan_ext.engine.fast.depths import DISK_BUFFERS, SPARE_GRADIENTS
from torchtitan_ext.planner.machine import Machine, Speeds
from torchtitan_ext.planner.speed.demands import Demand, demands
from torchtitan_ext.planner.workload import Workload

WORTHWHILE = 0.98  # of a plan's time. A smaller gain is not worth a change, nor memory that allowances only guess at

LAUNCH_SECONDS = 25e-6  # of the host, with all the Python that leads up to one. Timed on the stub driver
KERNEL_START_SECONDS = 2e-6  # of the GPU
EARLY_UPDATE_COST = 1.15  # as a whole, with enough cores to be bound by memory: it moves 28 bytes in place of 26
_UNHIDDEN = 0.04  # of the work that overlaps the slowest part: that of the first unit and of the last
_BLOCKS_BEHIND = 2  # whose early update is unfinished when backward ends
_RESIDENT_UPDATE_BYTES = 30  # of the device's memory, for each parameter: the norm, and Adam

_RESOURCES = {
    "compute": "GPU",
    "bus": "bus",
    "collectives": "bus",
    "launches": "host",
    "host update": "host",
    "disk": "disk",
}


@dataclass(frozen=True)
class StepTime:
    seconds: float
    parts: dict[str, float]  # the seconds that each resource is busy; they overlap
    on_gpu: bool = True

    @property
    def bottleneck(self) -> str:
        return max(self.parts, key=self.parts.__getitem__)

    @property
    def bound_by(self) -> str:
        """The GPU, the bus, the host or the disk."""
        resource = _RESOURCES[self.bottleneck]
        return resource if self.on_gpu or resource == "disk" else "host"

    def __str__(self) -> str:
        how = ", which launches the kernels" if self.bottleneck == "launches" else ""
        return f"{format_seconds(self.seconds)}, bound by the {self.bound_by}{how}"


def format_seconds(seconds: float) -> str:
    return f"{two_digits(seconds)} s"


def format_duration(seconds: float) -> str:
    for unit, size_seconds in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size_seconds:
            return f"{two_digits(seconds / size_seconds)} {unit}"
    return format_seconds(seconds)


def two_digits(number: float) -> str:
    """The number to two significant digits, which is all that an estimate deserves."""
    return f"{float(f'{number:.2g}'):,.12g}"


def estimate_step_time(work: Workload, machine: Machine, speeds: Speeds) -> StepTime:
    strategy, layout = work.strategy, work.geometry.layout
    updated = work.offloaded.trained * work.share * machine.local_ranks
    updated *= 1 if strategy.offloads_fast else 2  # the stock engine takes three passes
    updated *= EARLY_UPDATE_COST if work.updates_early else 1
    disk_bytes_per_second = speeds.disk_bytes_per_second / machine.local_ranks
    state_on_disk = 2 * work.state.disk / disk_bytes_per_second
    base_on_disk = 2 * work.backwards * work.streamed_bytes / disk_bytes_per_second
    base_on_disk *= max(0, 1 - DISK_BUFFERS * layout.pipeline / work.model.n_layers)  # still there as a pass turns
    idle_tokens = speeds.matmul_flops / speeds.memory_bytes_per_second
    asked = demands(work, machine, idle_tokens)
    directions = [_busy_seconds(each, machine, speeds) for each in asked]
    waits = [each.awaited_bytes / speeds.bus_bytes_per_second for each in asked]
    resident_update = work.resident.trained * work.share * _RESIDENT_UPDATE_BYTES / speeds.memory_bytes_per_second
    parts = {name: sum(busy[name] for busy in directions) for name in directions[0]}
    parts["compute"] += resident_update
    parts["collectives"] += sum(waits)
    parts |= {"host update": updated / speeds.host_update_parameters_per_second, "disk": state_on_disk + base_on_disk}

    # Forward is a quarter to a third of the work and half of the reads, so each direction has its own slowest part.
    bubble = (layout.pipeline - 1) / work.geometry.pipeline_parts / (len(work.geometry.stages) / layout.pipeline)
    forward, backward = (
        (_side_by_side(*busy.values(), base_on_disk / 2) + wait) * (1 + bubble)
        for busy, wait in zip(directions, waits, strict=True)
    )

    update = max(parts["host update"], state_on_disk)
    if strategy.offloads_fast and machine.gpu is not None:
        seconds = _with_overlapped_update(work, speeds, forward, backward, update)
    else:
        seconds = forward + backward + update
    return StepTime(seconds + resident_update, parts, on_gpu=machine.gpu is not None)


def _with_overlapped_update(work: Workload, speeds: Speeds, forward: float, backward: float, update: float) -> float:
    """The first forward follows the host from unit to unit. Backward hides the units that are updated early."""
    offloaded, ends, model = max(1, work.offloaded.trained), work.inventory.ends.trained, work.model
    late, paced = update, 0.0
    if work.updates_early:
        block = update * (offloaded - ends) / offloaded / max(1, model.n_layers - work.resident_layers)
        early = update * work.updated_early / offloaded
        # The resident blocks come last in backward. They hide the host's backlog, but not the waits for it before them.
        resident = backward * work.resident_layers / model.n_layers
        late = min(update, (update - early) / EARLY_UPDATE_COST + max(0, _BLOCKS_BEHIND * block - resident))
        paced = early - SPARE_GRADIENTS * block + resident
    backward = max(paced, _side_by_side(backward, update - late))

    # Nothing hides the first unit's gradient, update and upload, nor the loss, which waits for the last unit.
    first = ends if model.tie_embeddings else ends / 2
    crossing = 2 * first * work.offloaded_weight_bytes * work.share / speeds.bus_bytes_per_second
    if not work.strategy.overlaps_update:
        return crossing + late + forward + backward
    head = 3 * work.inventory.spec.head.numel
    following, start = forward / work.groups * (1 - head / (head + work.inventory.active_numel)), first / offloaded
    start = min(late, start * update)
    return crossing + start + _side_by_side(following, late - start) + forward - following + backward


def _busy_seconds(demand: Demand, machine: Machine, speeds: Speeds) -> dict[str, float]:
    has_gpu = machine.gpu is not None
    kernels = demand.flops / speeds.matmul_flops + demand.memory_bytes / speeds.memory_bytes_per_second
    return {
        "compute": kernels + demand.launches * KERNEL_START_SECONDS,
        "bus": has_gpu * max(demand.upload_bytes, demand.download_bytes) / speeds.bus_bytes_per_second,
        "collectives": demand.collective_bytes / speeds.bus_bytes_per_second,  # as without NVLink
        "launches": has_gpu * demand.launches * LAUNCH_SECONDS,
    }


def _side_by_side(*seconds: float) -> float:
    return max(seconds) + _UNHIDDEN * (sum(seconds) - max(seconds))

"""The fast engine: FSDP2 holds bf16 shards, and the host updates them while the next forward has begun."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from torchtitan_ext.config.sections.training import OptimizerOptions
from torchtitan_ext.distributed.shard import Box, Shard
from torchtitan_ext.distributed.world import World
from torchtitan_ext.offload.gradients import GradientReducer
from torchtitan_ext.offload.host_memory import HostMemory
from torchtitan_ext.offload.side_stream import SideStream
from torchtitan_ext.offload.state_store import InMemory, OnDisk, StateFile, StateStore
from torchtitan_ext.offload.unit_state import UnitState, stretches
from torchtitan_ext.optim.adam import AdamStep
from torchtitan_ext.optim.formats import Compact, Float32, Format, Split
from torchtitan_ext.optim.state import Field
from torchtitan_ext.runtime.sharding import ShardedUnit

# With state on disk. Some wait for it while the others compute, and each keeps a buffer of one stretch.
DISK_THREADS = 8


@dataclass(frozen=True)
class FastSettings:
    resident: frozenset[int | None]  # the layers whose state stays on the device; None is embedding and output
    compact: bool
    one_backward_per_step: bool  # otherwise gradients wait for each other, in fp32
    disk_path: Path | None
    overlap_update: bool


class FastEngine:
    def __init__(
        self,
        units: Sequence[ShardedUnit],
        options: OptimizerOptions,
        world: World,
        settings: FastSettings,
        host_memory: HostMemory,
    ) -> None:
        self.shards: Sequence[Shard] = [parameter.shard for unit in units for parameter in unit.parameters]
        self.updates_done = 0
        self.waited_seconds = 0.0
        self._options, self._settings, self._device = options, settings, world.device
        self._file = None if settings.disk_path is None else self._open_state_file(settings.disk_path, units)
        self._states = [self._allocate(unit, host_memory) for unit in units]
        self._state_of = {p.shard.name: state for state in self._states for p in state.unit.parameters}
        self._gradients = GradientReducer(self._states, world)
        threads = DISK_THREADS if self._file else torch.get_num_threads()
        self._pool = ThreadPoolExecutor(threads, thread_name_prefix="host-update")
        self._updating: dict[UnitState, list[Future[None]]] = {}

        self._uploads = SideStream(world.device)
        for state in self._states:
            if world.layout.shard == 1 and world.device.type != "cpu":
                self._gather_without_peers(state.unit, is_split=world.layout.tensor > 1)
            state.unit.group.before_gather(partial(self._bring_up_to_date, state))

    def _gather_without_peers(self, unit: ShardedUnit, is_split: bool) -> None:
        if unit.placement.on_host and unit.gathers_as_stored:
            unit.group.upload_in_place(self._uploads.running)
        elif unit.placement.on_host:
            unit.group.prefetch_without_peers(self._uploads.upload)
        elif unit.gathers_as_stored and not is_split:
            unit.group.compute_on_shards()

    def _format(self, unit: ShardedUnit) -> Format:
        if self._settings.compact:
            return Compact(self._options)
        return Float32() if unit.placement.dtype == torch.float32 else Split()

    def _open_state_file(self, folder: Path, units: Sequence[ShardedUnit]) -> StateFile:
        rank_bytes = sum(
            parameter.padded_numel * dtype.itemsize
            for unit in units
            if unit.layer not in self._settings.resident
            for parameter in unit.parameters
            if parameter.shard.trainable
            for dtype in self._format(unit).state_dtypes
        )
        file = StateFile(folder)
        file.check_space(rank_bytes)
        return file

    def _allocate(self, unit: ShardedUnit, host_memory: HostMemory) -> UnitState:
        resident = unit.layer in self._settings.resident

        def make_store(dtypes: Sequence[torch.dtype], numel: int) -> StateStore:
            if self._file is None or resident:
                return InMemory(dtypes, numel, self._device if resident else torch.device("cpu"))
            return OnDisk(dtypes, numel, self._file)

        # Rounding saves the bus, the host's memory, or compact state's bytes. Resident exact state gains nothing.
        is_rounded = self._settings.one_backward_per_step and (self._settings.compact or not resident)
        gradient_dtype = unit.placement.dtype if is_rounded else torch.float32
        return UnitState(unit, resident, self._format(unit), make_store, gradient_dtype, self._device, host_memory)

    def read(self, shard: Shard, field: Field, band: Box) -> Tensor:
        self.wait()
        return self._state_of[shard.name].read(shard, field, band)

    def write(self, shard: Shard, field: Field, band: Box, values: Tensor) -> None:
        self.wait()
        self._state_of[shard.name].write(shard, field, band, values)

    def squared_gradient_norm(self) -> Tensor:
        return self._gradients.squared_norm()

    def update(self, lr: float, gradient_scale: float) -> None:
        self._gradients.end_step()
        self.updates_done += 1
        step = AdamStep(self._options, self.updates_done, lr, gradient_scale)
        for state in self._states:  # in forward order, which the pool keeps
            if not state.resident:
                self._updating[state] = [self._pool.submit(state.update, part, step) for part in stretches(state.numel)]
        for state in self._states:
            if state.resident:
                state.update_resident(step)
                state.release_gradient()
        if not self._settings.overlap_update:
            self.wait()

    def discard_gradients(self) -> None:
        self._gradients.end_step()
        for state in self._states:
            state.release_gradient()

    def wait(self) -> None:
        for state in list(self._updating):
            self._await_update(state)

    def _await_update(self, state: UnitState) -> None:
        started = time.perf_counter()
        for future in self._updating.get(state, ()):
            future.result()  # after a failure it stays listed, so that the half-updated unit can never be saved
        self._updating.pop(state, None)
        self.waited_seconds += time.perf_counter() - started

    def _bring_up_to_date(self, state: UnitState) -> torch.Event | None:
        self._await_update(state)
        if state.device_copy is None or not state.device_copy_is_stale:
            return None
        state.device_copy_is_stale = False
        with self._uploads.running() as arrived:
            state.device_copy.copy_(state.weights, non_blocking=True)
        return arrived

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self._file is not None:
            self._file.close()

"""One unit's weights, gradient and optimizer state, as flat arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from torchtitan_ext.distributed.shard import Box, Shard
from torchtitan_ext.engine.fast.host_memory import HostMemory
from torchtitan_ext.engine.fast.state_store import InMemory, StateStore
from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.machine.bus import aligned
from torchtitan_ext.optim.adam import AdamStep, EarlyPass
from torchtitan_ext.optim.formats import Compact, Format, Split
from torchtitan_ext.optim.state import Field
from torchtitan_ext.parallel.fsdp import ShardedUnit

# An update goes chunk by chunk: the unit of work for a host thread, and the bound on buffers and temporaries.
CHUNK_NUMEL = 1 << 22


def chunks(numel: int) -> Iterator[slice]:
    for start in range(0, numel, CHUNK_NUMEL):
        yield slice(start, min(start + CHUNK_NUMEL, numel))


class UnitState:
    """The trained shards lie end to end in `weights`, each with FSDP's padding; the other arrays match it.

    They are on the host unless the unit is `resident`. If FSDP holds its shards on the device all the same, those
    are `device_copy`, which follows `weights` after each change.

    A resident fp32 gradient has no buffer of its own. It is backward's sum, and lives only until the update, so it
    takes its memory as the activations give theirs up.
    """

    def __init__(
        self,
        unit: ShardedUnit,
        resident: bool,
        format: Format,
        make_store: Callable[[Sequence[torch.dtype], int], StateStore],
        gradient_dtype: torch.dtype,
        device: torch.device,
        host_memory: HostMemory,
        streamed: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`streamed` has the memory of the frozen shards that come from a disk."""

        def zeros(numel: int, dtype: torch.dtype, on_host: bool) -> Tensor:
            return host_memory.zeros(numel, dtype) if on_host else torch.zeros(numel, dtype=dtype, device=device)

        streamed = streamed or {}
        self.unit = unit
        self.resident = resident
        # Copies that other tensor-parallel ranks also hold come last, so that the norm counts one leading slice.
        self.trained = sorted((p for p in unit.parameters if p.shard.trainable), key=lambda p: p.is_tensor_replicated)
        *starts, self.numel = accumulate((parameter.padded_numel for parameter in self.trained), initial=0)
        self.starts = {parameter.shard.name: start for parameter, start in zip(self.trained, starts, strict=True)}
        self.counted_numel = sum(p.padded_numel for p in self.trained if p.shard.is_first_replica)

        self.weights = zeros(self.numel, unit.placement.dtype, on_host=not resident)
        self.gradient_is_sum = resident and gradient_dtype == torch.float32
        self.gradient = zeros(0 if self.gradient_is_sum else self.numel, gradient_dtype, on_host=not resident)
        held_apart = not resident and not unit.placement.on_host
        self.device_copy = zeros(self.numel, unit.placement.dtype, on_host=False) if held_apart else None
        self.device_copy_is_stale = False
        self._format, self._zeros = format, zeros
        self._store = make_store(format.state_dtypes, self.numel)

        # The frozen shards lie end to end too, so that they cross the bus together.
        self._frozen = {p.shard.name: streamed[p.shard.name] for p in unit.parameters if p.shard.name in streamed}
        frozen = [p for p in unit.parameters if not p.shard.trainable and p.shard.name not in streamed]
        *offsets, frozen_bytes = accumulate((aligned(parameter.padded_bytes) for parameter in frozen), initial=0)
        memory = zeros(frozen_bytes, torch.uint8, unit.placement.on_host)
        for parameter, offset in zip(frozen, offsets, strict=True):
            own = memory.narrow(0, offset, parameter.padded_bytes)
            self._frozen[parameter.shard.name] = own.view(parameter.fsdp.sharded.dtype)

        held = self.weights if self.device_copy is None else self.device_copy
        for parameter in unit.parameters:
            name, numel = parameter.shard.name, parameter.padded_numel
            is_trained = parameter.shard.trainable
            parameter.fsdp.adopt(held.narrow(0, self.starts[name], numel) if is_trained else self._frozen[name])

    @cached_property
    def gradient_remainder(self) -> Tensor:
        """What rounding has taken off `gradient`. Only a step of many backward passes has one."""
        return self._zeros(self.numel, self.gradient.dtype, on_host=not self.resident)

    def update(self, chunk: slice, step: AdamStep) -> None:
        for part, name in self._runs(chunk, step):
            if own := step.of(name):
                with self._store.window(part) as state:
                    self._format.update(self.weights[part], self.gradient[part], state, own, part.start)
        self.device_copy_is_stale = True

    def update_early(self, early: EarlyPass, last_gradient: Tensor, gradient: Tensor, chunk: slice) -> None:
        assert isinstance(self._format, Split | Compact)
        for part, name in self._runs(chunk, *early.steps):
            with self._store.window(part) as state:
                gradients = last_gradient[part], gradient[part]
                self._format.update_early(self.weights[part], gradients, state, early.of(name), part.start)
        self.device_copy_is_stale = True

    def update_resident(self, step: AdamStep) -> None:
        if not uses_twin("adam", self.weights.device):
            for chunk in chunks(self.numel):
                self.update(chunk, step)
            return
        for part, name in self._runs(slice(0, self.numel), step):
            if own := step.of(name):
                with self._store.window(part) as state:
                    self._format.update_with_twin(self.weights[part], self.gradient[part], state, own)

    def _runs(self, chunk: slice, *steps: AdamStep | None) -> Iterator[tuple[slice, str]]:
        """`chunk`, cut where neighbours take different steps. Each part comes with one of its parameters' names."""
        runs = groupby(self.starts, lambda name: [id(step.exceptions.get(name, step)) for step in steps if step])
        firsts = [next(names) for _, names in runs]
        bounds = pairwise([*(self.starts[name] for name in firsts), self.numel])
        for name, (start, stop) in zip(firsts, bounds, strict=True):
            if (part := slice(max(start, chunk.start), min(stop, chunk.stop))).start < part.stop:
                yield part, name

    def release_gradient(self) -> None:
        if self.gradient_is_sum:
            self.gradient = self.gradient.new_empty(0)

    def read(self, shard: Shard, field: Field, chunk: Box) -> Tensor:
        if not shard.trainable:
            return self._frozen[shard.name][shard.box.flat_range(chunk)].view(chunk.sizes).to("cpu", copy=True)
        values = torch.empty(chunk.sizes)
        for part, flat in self._parts(shard, chunk):
            with self._store.window(flat, modify=False) as state:
                values.view(-1)[part] = self._format.read(field, self.weights[flat], state)
        return values

    def has_view_of(self, field: Field) -> bool:
        """Whether the field is in memory and in fp32."""
        is_packed = isinstance(self._format, Compact) or (field == "weight" and isinstance(self._format, Split))
        return isinstance(self._store, InMemory) and not is_packed

    def view(self, shard: Shard, field: Field) -> Tensor:
        """All of a trained shard, as `read` gives it. It is a copy unless `has_view_of` the field."""
        if not self.has_view_of(field):
            return self.read(shard, field, shard.box)
        flat = slice(start := self.starts[shard.name], start + shard.box.numel)
        with self._store.window(flat, modify=False) as state:
            return self._format.read(field, self.weights[flat], state).view(shard.box.sizes)

    def write(self, shard: Shard, field: Field, chunk: Box, values: Tensor) -> None:
        values = values.reshape(-1)
        if not shard.trainable:
            self._frozen[shard.name][shard.box.flat_range(chunk)] = values
            return
        for part, flat in self._parts(shard, chunk):
            with self._store.window(flat) as state:
                given = values[part].to(self.weights.device, torch.float32)
                self._format.write(field, self.weights[flat], state, given)
        self.device_copy_is_stale = True

    def _parts(self, shard: Shard, chunk: Box) -> Iterator[tuple[slice, slice]]:
        """Bounded parts of `chunk`: where each lies in the chunk, and in the flat arrays."""
        start = self.starts[shard.name]
        for part in chunk.row_chunks(CHUNK_NUMEL):
            in_shard = shard.box.flat_range(part)
            yield chunk.flat_range(part), slice(start + in_shard.start, start + in_shard.stop)

"""One rank's run, from loading to saving, with the build and the engines that train."""

import gc
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import Mock, patch

import torch
from torch import Tensor

from torchtitan_ext import device as devices
from torchtitan_ext.build import Built, build
from torchtitan_ext.config.config import Config
from torchtitan_ext.config.load import config_from_values
from torchtitan_ext.data.batch import Batch
from torchtitan_ext.distributed.world import World
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.kernels.operators import BODIES
from torchtitan_ext.kernels.twins import using_twins, wanted_twins
from torchtitan_ext.nn import attention
from torchtitan_ext.nn.fused_projection import linear_with_adapter
from torchtitan_ext.offload import engine as fast_engine
from torchtitan_ext.offload.unit_state import UnitState
from torchtitan_ext.optim.state import FIELDS
from torchtitan_ext.planner.timeline import Job, Timeline
from torchtitan_ext.planner.tracing import internals
from torchtitan_ext.planner.tracing.internals import allocation_of
from torchtitan_ext.planner.tracing.ledger import Ledger
from torchtitan_ext.runtime.units import EmbeddingUnit, LossUnit, Unit


class Rehearsal:
    """There can be one in a process, and no other use of torch."""

    def __init__(self, tracing: type[internals.Tracing] = internals.Tracing) -> None:
        self._kernels = internals.install_device()
        internals.tell_meshes_apart()
        packed = (attention.packed_attention, attention._packed_attention_backward)
        opened = dict(map(internals.body_of, packed)) | {linear_with_adapter: BODIES[linear_with_adapter]}
        self._tracing = tracing(opened)
        self._world: World | None = None
        torch.autograd.set_multithreading_enabled(False)
        gc.disable()  # as in training, where a cycle holds its tensors until the next collection

    def trace(self, job: Job) -> Timeline:
        values = {key: value for key, value in json.loads(job.settings).items() if value is not None}
        config, world = config_from_values(values, BUILT_IN), self._join(job)
        ledger = self._tracing.ledger = Ledger()
        twins = [t for t in wanted_twins(config.kernels.backend, world.device.type) if t not in job.failed_twins]
        with (
            _standing_in(job, ledger),
            using_twins(twins, world.device),
            self._tracing,
            build(config, job.model, job.geometry, world) as built,
        ):
            _label_state(built, ledger)
            _touch_largest_band(built, write=True)
            with _marking_units(ledger):
                _step(built, config, job, ledger)
            if config.validation.enable:
                ledger.begin("validation")
                sequences = config.validation.local_batch_size or config.training.local_batch_size
                built.runner.summed_loss(_batch(config, sequences, config.validation.seq_len))
            if config.checkpoint.enable:
                ledger.begin("save")
                _touch_largest_band(built, write=False)
            return ledger.timeline()

    def _join(self, job: Job) -> World:
        device = torch.device(internals.DEVICE_TYPE, 0) if job.on_gpu else torch.device("cpu")
        world, layout = self._world, job.geometry.layout
        if world is None or (world.device, world.layout, world.rank) != (device, layout, job.rank):
            internals.join_absent_ranks(job.rank, layout.ranks)
            world = self._world = World(device, layout)
        return world


@contextmanager
def _standing_in(job: Job, ledger: Ledger) -> Iterator[None]:
    """Replace the few things that need real data, a real disk or a real GPU."""
    update = UnitState.update
    buffers: dict[int, Tensor] = {}

    def update_one_stretch(state: UnitState, stretch: slice, step: Any) -> None:
        if state.resident and job.on_gpu and stretch.start == 0:  # the others repeat it, and the host allocates nothing
            update(state, stretch, step)

    def reserve(size_bytes: int) -> int:
        ledger.disk_bytes += size_bytes
        return 0

    def buffer(slot: int, numel: int, dtype: torch.dtype) -> Tensor:
        if len(buffers.get(slot, ())) < (of_all_threads := fast_engine.DISK_THREADS * numel):
            buffers[slot] = torch.empty(of_all_threads, dtype=dtype)
            allocation_of(buffers[slot]).label = "temporaries"
        return buffers[slot][:numel]

    def longest_examples(positions: Tensor) -> list[tuple[slice, slice]]:
        return [(slice(row, row + 1), slice(None)) for row in range(min(2, len(positions)))]

    with (
        patch.object(UnitState, "update", update_one_stretch),
        patch.object(fast_engine, "StateFile", lambda folder: Mock(reserve=reserve, buffer=buffer)),
        patch.object(attention, "_examples", longest_examples),
        patch.object(devices, "_own_pages", partial(torch.zeros, dtype=torch.uint8)),
        patch.object(devices, "has_float8_matmul", lambda device: job.has_float8),
        patch.object(attention, "has_bf16_units", lambda device: job.has_bf16),
    ):
        yield


def _label_state(built: Built, ledger: Ledger) -> None:
    for unit in built.units:
        for parameter in unit.parameters:
            allocation_of(parameter.fsdp.sharded).label = "weights"
    if isinstance(built.engine, fast_engine.FastEngine):
        for state in built.engine._states:
            allocation_of(state.weights).label = "weights"
            allocation_of(state.gradient).label = "gradients"
    allocation_of(built.runner._rope).label = "temporaries"
    ledger.label_the_rest("optimizer state")


def _touch_largest_band(built: Built, write: bool) -> None:
    """Loading and saving go band by band, so one band shows their peak."""
    shards = [shard for shard in built.engine.shards if shard.box.numel and (write or shard.trainable)]
    for shard in sorted(shards, key=lambda shard: shard.box.numel)[-1:]:
        band = next(shard.box.bands())
        if write:
            built.engine.write(shard, "weight", band, torch.empty(band.sizes))
        else:
            for field in FIELDS:
                built.engine.read(shard, field, band)


@contextmanager
def _marking_units(ledger: Ledger) -> Iterator[None]:
    """Begin a moment at each unit's forward and backward, before FSDP's own hooks gather anything."""

    def call(unit: Unit, *args: Any) -> Tensor:
        name = "embedding" if isinstance(unit, EmbeddingUnit) else "loss" if isinstance(unit, LossUnit) else unit.layer
        ledger.begin("forward", name)
        with unit.register_forward_hook(partial(mark_backward, name), prepend=True):
            return torch.nn.Module.__call__(unit, *args)

    def mark_backward(name: int | str | None, unit: Unit, args: Any, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda _: ledger.begin("backward", name))

    with patch.object(Unit, "__call__", call):
        yield


def _step(built: Built, config: Config, job: Job, ledger: Ledger) -> None:
    ledger.begin("forward")
    with ExitStack() as contexts:
        for context in built.policies.forward_contexts:
            contexts.enter_context(context())
        built.runner.forward_backward(_batch(config, job.geometry.micro_batches * config.training.local_batch_size))
    for unit in built.units:
        for parameter in unit.parameters:
            if parameter.fsdp.sharded.grad is not None:
                allocation_of(parameter.fsdp.sharded.grad).label = "gradients"
    ledger.begin("update")
    built.engine.squared_gradient_norm()
    built.engine.update(lr=1.0, gradient_scale=0.5)
    built.engine.wait()
    for hook in built.policies.after_step:
        hook(built.model)


def _batch(config: Config, sequences: int, seq_len: int | None = None) -> Batch:
    tokens = torch.empty(sequences, seq_len or config.training.seq_len, dtype=torch.int64)
    allocation_of(tokens).label = "token ids"
    is_packed = config.data.dataset == "sft" and config.data.packing
    return Batch(tokens, tokens, tokens if is_packed else None, trained_tokens=tokens.numel())

"""The parts that carry out a plan of execution: each unit's placement, the engine, and the route."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy

from torchtitan_ext.config.sections.training import OptimizerOptions
from torchtitan_ext.distributed.world import World
from torchtitan_ext.engine.execution import ExecutionPlan
from torchtitan_ext.engine.fast.activation_offload import ActivationOffload
from torchtitan_ext.engine.fast.engine import EngineSettings, FastEngine
from torchtitan_ext.engine.fast.host_memory import HostMemory
from torchtitan_ext.engine.fast.layer_major import LayerMajor
from torchtitan_ext.engine.loss import MicroBatch
from torchtitan_ext.engine.protocol import Engine
from torchtitan_ext.engine.routes import Direct
from torchtitan_ext.engine.stock import StockEngine
from torchtitan_ext.models.units import Route
from torchtitan_ext.parallel.fsdp import Placement, ShardedUnit


def placement_of(plan: ExecutionPlan, device: torch.device, layer: int | None) -> Placement:
    storage = plan.storage(layer)
    pins = plan.pins_memory and plan.engine == "stock" and device.type != "cpu"  # the fast engine pins its own buffers
    policy = CPUOffloadPolicy(pin_memory=pins) if storage.shards_on_host else OffloadPolicy()
    return Placement(policy, getattr(torch, storage.weight_dtype))


class Assembly:
    """Its three methods fill the slots of `Policies` that no outside extension has claimed."""

    def __init__(self, settings: EngineSettings, device: torch.device, blocks_are_compiled: bool = False) -> None:
        self.plan, self._settings, self._device = settings.plan, settings, device
        self._host_memory = HostMemory(device, self.plan.pins_memory)
        self._keeps = self.plan.keeps
        if blocks_are_compiled:  # the route cannot see into one, so it recomputes parts of itself
            self._keeps = ["input" if keep == "input" else "everything" for keep in self._keeps]

    def placement(self, layer: int | None) -> Placement:
        return placement_of(self.plan, self._device, layer)

    def engine(self, units: Sequence[ShardedUnit], options: OptimizerOptions, world: World) -> Engine:
        if self.plan.engine == "stock":
            return StockEngine(units, options, world)
        return FastEngine(units, options, world, self._settings, self._host_memory)

    def route(self, batches: Sequence[MicroBatch]) -> Route:
        return LayerMajor(batches, self._activations, self._keeps) if self.plan.is_layer_major else Direct(batches)

    @cached_property
    def _activations(self) -> ActivationOffload:
        return ActivationOffload(self._device, self._host_memory)

    def close(self) -> None:
        self._host_memory.close()

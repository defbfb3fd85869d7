"""A job in round numbers, without a trace: enough for a lower bound on memory and for the step time. No torch."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.load import with_values
from torchtitan_ext.config.schema import options_of
from torchtitan_ext.engine.fast.update_mode import gains_from_early_update, obstacle_to_early_update, refuse_obstacle
from torchtitan_ext.extension import Extension, described_spec, extensions_of, is_outside, outside_contributors
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import family_named
from torchtitan_ext.parallel.geometry import Geometry
from torchtitan_ext.planner.inventory import Inventory, Part
from torchtitan_ext.planner.machine import Machine


@dataclass(frozen=True)
class Held:
    """Bytes that one rank holds, on average over a pipeline's ranks."""

    device: float = 0
    host: float = 0
    disk: float = 0

    def __add__(self, other: Held) -> Held:
        return Held(self.device + other.device, self.host + other.host, self.disk + other.disk)

    def __mul__(self, factor: float) -> Held:
        return Held(self.device * factor, self.host * factor, self.disk * factor)


class Workload:
    """Without an `inventory`, the model is as the extensions describe it. A `machine` settles what is left to it."""

    def __init__(
        self,
        config: Config,
        model: ModelArgs,
        ranks: int,
        inventory: Inventory | None = None,
        machine: Machine | None = None,
    ) -> None:
        self.config, self.model, self.strategy = config, model, config.strategy
        self.geometry, self._machine = Geometry.of(config, model, ranks), machine
        self.inventory = inventory or Inventory(described_spec(config, model))
        strategy, layout, micro_batches = self.strategy, self.geometry.layout, self.geometry.micro_batches
        self.together = strategy.micro_batches_together(micro_batches, pipelined=layout.pipeline > 1)
        self.groups = math.ceil(micro_batches / self.together)
        self.backwards = self.groups * self.geometry.pipeline_parts
        self.offloads_activations = strategy.offloads_activations or self.together > 1
        self.resident_layers = min(strategy.resident_layers, model.n_layers) if strategy.offloads_fast else 0
        self.compute_bytes = 4 if config.training.mixed_precision_param == "float32" else 2
        self.micro_batch_tokens = config.training.local_batch_size * config.training.seq_len
        self.share = 1 / (layout.shard * layout.tensor * layout.pipeline)  # of the parameters, on one rank
        self.keeps = strategy.keeps(model.n_layers, self.together)
        self.blocks_keeping = Counter(self.keeps)
        self.updates_early = strategy.offloads_fast and self._would_update_early()

    def _would_update_early(self) -> bool:
        config, machine, micro_batches = self.config, self._machine, self.geometry.micro_batches
        if self.strategy.update != "auto":
            refuse_obstacle(config, micro_batches)
            return self.strategy.update == "during_backward"
        if machine is None or machine.gpu is None or obstacle_to_early_update(config, micro_batches):
            return False
        gains = gains_from_early_update(config, machine.threads_per_rank, machine.local_ranks)
        return gains and not outside_contributors(config)

    def on(self, machine: Machine) -> Workload:
        if machine == self._machine:
            return self
        return Workload(self.config, self.model, self.geometry.layout.ranks, self.inventory, machine)

    def with_settings(self, values: Mapping[str, Any]) -> Workload:
        inventory = self.inventory if self._keys_that_shape_the_model.isdisjoint(values) else None
        return Workload(
            with_values(self.config, values), self.model, self.geometry.layout.ranks, inventory, self._machine
        )

    def with_strategy(self, **wishes: Any) -> Workload:
        return self.with_settings(self.config.settings_for(**wishes))

    @cached_property
    def _keys_that_shape_the_model(self) -> set[str]:
        shaping = (e for e in extensions_of(self.config) if is_outside(e) or type(e).describe is not Extension.describe)
        return {"job.extensions", "training.mixed_precision_param"}.union(*(options_of(type(e)) for e in shaping))

    @property
    def trained_parameters(self) -> int:
        return self.inventory.whole.trained

    @property
    def resident(self) -> Part:
        """What has its state on the device."""
        return self.inventory.first_blocks[self.resident_layers] if self.strategy.offloads else self.inventory.whole

    @property
    def offloaded(self) -> Part:
        return self.inventory.whole - self.resident

    @property
    def offloaded_weight_bytes(self) -> int:
        """Of one trained parameter, as FSDP holds it."""
        if self.strategy.state_format == "compact":
            return 2
        return self.compute_bytes if self.strategy.offloads_fast else 4

    def held_by(self, part: Part, is_resident: bool) -> Held:
        strategy, is_exact = self.strategy, self.strategy.state_format == "exact"
        is_resident = is_resident or not strategy.offloads
        weight = 4 if is_resident and is_exact else self.offloaded_weight_bytes
        gradient = weight if self.backwards == 1 else 4
        state = 12 - weight if is_exact else 4
        weights = part.trained * weight + part.frozen_bytes
        if is_resident:
            return Held(device=weights + part.trained * (gradient + state)) * self.share
        held = Held(host=part.trained * (weight + gradient))
        held += Held(host=part.frozen_bytes) if strategy.offloads_weights else Held(device=weights)
        held += Held(disk=part.trained * state) if strategy.state_folder else Held(host=part.trained * state)
        return held * self.share

    def resident_bytes(self, layers: int) -> float:
        """What the first so many blocks add to the GPU that has them, if they stay on it."""
        blocks = self.inventory.first_blocks[layers]
        added = self.held_by(blocks, is_resident=True).device - self.held_by(blocks, is_resident=False).device
        return added * self.geometry.layout.pipeline

    def layers_within(self, size_bytes: float) -> int:
        """The most resident blocks that add no more than that."""
        return bisect_right(range(1, self.model.n_layers + 1), size_bytes, key=self.resident_bytes)

    @property
    def streamed_bytes(self) -> float:
        """One rank's frozen weights on the disk."""
        is_on_disk = self.strategy.offloads_fast and self.strategy.frozen_place == "disk"
        return (self.offloaded - self.inventory.ends).frozen_bytes * self.share if is_on_disk else 0

    @property
    def state(self) -> Held:
        """Weights, gradients and optimizer state. The disk's part is only the last."""
        held = self.held_by(self.resident, is_resident=True) + self.held_by(self.offloaded, is_resident=False)
        return held + Held(host=-self.streamed_bytes)

    @property
    def floor(self) -> Held:
        """A lower bound on the peak, which has gathered weights and temporaries besides."""
        is_fp32 = self.strategy.state_format == "exact" or self.backwards > 1
        gradient_bytes = 4 * self.resident.trained * self.share * is_fp32  # these appear as the activations go
        return self.state + replace(self.activations, device=max(0, self.activations.device - gradient_bytes))

    @cached_property
    def activations(self) -> Held:
        """No more than backward needs."""
        model, layout, strategy = self.model, self.geometry.layout, self.strategy
        outside_mlp, in_mlp = family_named(model.family).activations_per_token(model)
        in_mlp -= 0 if self.inventory.trains_every_mlp else min(in_mlp, model.ffn_dim)  # a frozen layer keeps no input
        whole_block = outside_mlp + (0 if strategy.tile_tokens else in_mlp)
        tokens, blocks = self.micro_batch_tokens / self.geometry.pipeline_parts, model.n_layers // layout.pipeline
        recomputed = (model.n_layers - self.blocks_keeping["everything"]) // layout.pipeline
        attention = (self.blocks_keeping["attention"] + self.blocks_keeping["costly"]) // layout.pipeline
        whole, partial = blocks - recomputed, model.n_heads * model.head_dim * attention
        if self.offloads_activations:
            on_host = model.dim * recomputed + partial * (not strategy.compiles)
            values = Held(device=whole_block * max(1, whole * self.together), host=on_host * self.together)
        else:
            of_others = (model.dim + partial / max(1, recomputed)) * max(0, recomputed - 1)
            values = Held(device=whole_block * max(1, whole) + of_others)
        return values * (tokens * self.compute_bytes / layout.tensor)

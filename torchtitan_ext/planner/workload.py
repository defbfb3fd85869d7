"""A job in round numbers, without a trace: enough for a lower bound on memory and for the step time. No torch."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.load import with_values
from torchtitan_ext.config.schema import options_of
from torchtitan_ext.config.strategy import Keep
from torchtitan_ext.engine.execution import Hardware, plan_execution
from torchtitan_ext.engine.storage import DTYPE_BYTES, Held
from torchtitan_ext.extension import (
    Extension,
    declared_needs,
    described_spec,
    extensions_of,
    is_outside,
)
from torchtitan_ext.kernels.twins import wanted_twins
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.chain import Costs
from torchtitan_ext.parallel.geometry import Geometry
from torchtitan_ext.planner.inventory import Inventory, Part
from torchtitan_ext.planner.machine import Machine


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
        layout, needs = self.geometry.layout, self.inventory.needs or declared_needs(config)
        plan = self.execution = plan_execution(config, model.n_layers, self.geometry, self._hardware(), needs)
        self.per_gather, self.backwards = plan.micro_batches_per_gather, plan.backward_passes
        self.groups = math.ceil(self.geometry.micro_batches / self.per_gather)
        self.offloads_activations, self.resident_layers = plan.is_layer_major, plan.resident_layers
        self.keeps, self.blocks_keeping = plan.keeps, Counter(plan.keeps)
        self.updates_early = plan.update == "during_backward"
        self.compute_bytes = DTYPE_BYTES[config.training.mixed_precision_param]
        self.micro_batch_tokens = config.training.local_batch_size * layout.tokens_per_rank(config.training.seq_len)
        self.share = 1 / (layout.shard * layout.tensor * layout.pipeline)  # of the parameters, on one rank

    def _hardware(self) -> Hardware:
        if (machine := self._machine) is None:
            return Hardware()
        twins = wanted_twins(self.config.kernels.backend, "cuda" if machine.gpu else "cpu")
        has_adam_twin = "adam" in twins and not (machine.gpu and "adam" in machine.gpu.failed_twins)
        return Hardware(machine.gpu is not None, has_adam_twin, machine.threads_per_rank, machine.local_ranks)

    def on(self, machine: Machine) -> Workload:
        if machine == self._machine:
            return self
        return Workload(self.config, self.model, self.geometry.layout.ranks, self.inventory, machine)

    def with_settings(self, values: Mapping[str, Any]) -> Workload:
        inventory = self.inventory if self._keys_that_shape_the_model.isdisjoint(values) else None
        return Workload(
            with_values(self.config, values), self.model, self.geometry.layout.ranks, inventory, self._machine
        )

    def with_strategy(self, **choices: Any) -> Workload:
        return self.with_settings(self.config.settings_for(**choices))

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
        """The size of one trained parameter, as FSDP holds it."""
        return self.execution.offloaded.weight_bytes

    @property
    def updated_early(self) -> int:
        """How many trained parameters the host updates during backward."""
        blocks = [part.trained for part in self.inventory.blocks]
        layers = self.execution.layers_updated_early([(None, self.inventory.ends.trained), *enumerate(blocks)])
        return sum(blocks[layer] for layer in layers)

    def held_by(self, part: Part, is_resident: bool) -> Held:
        """One rank's bytes, on average over a pipeline's ranks, if no frozen weight is on the disk."""
        storage = self.execution.resident if is_resident else self.execution.storage(None)
        return storage.held(part.trained, part.frozen_bytes) * self.share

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
        is_on_disk = self.execution.offloaded.frozen_on_disk
        return (self.offloaded - self.inventory.ends).frozen_bytes * self.share if is_on_disk else 0

    @property
    def state(self) -> Held:
        """Weights, gradients and optimizer state. The disk's part is only the last."""
        held = self.held_by(self.resident, is_resident=True) + self.held_by(self.offloaded, is_resident=False)
        return held + Held(host=-self.streamed_bytes)

    @property
    def floor(self) -> Held:
        """A lower bound on the peak, which has gathered weights and temporaries besides."""
        is_fp32 = self.execution.resident.gradient_dtype == "float32"
        gradient_bytes = 4 * self.resident.trained * self.share * is_fp32  # these appear as the activations go
        return self.state + replace(self.activations, device=max(0, self.activations.device - gradient_bytes))

    @cached_property
    def activations(self) -> Held:
        """A lower bound on what backward needs, on average over a pipeline's stages."""
        inventory, layout, strategy = self.inventory, self.geometry.layout, self.strategy

        def in_mlp(costs: Costs) -> int:  # a frozen layer keeps no input
            return costs.kept_in_mlp - (0 if inventory.trains_every_mlp else min(costs.kept_in_mlp, costs.mlp_width))

        def outside_mlp(costs: Costs) -> int:  # tiles keep no queries, keys and values
            return costs.kept_outside_mlp - (costs.attention_width + costs.cached if strategy.tile_kv_heads else 0)

        def mean(values: Sequence[float], *keeps: Keep) -> float:
            own = [value for value, keep in zip(values, self.keeps, strict=True) if keep in keeps]
            return fmean(own or values)

        costs = [unit.costs for unit in inventory.spec.chain.blocks]
        kept = [outside_mlp(each) + (0 if strategy.tile_tokens else in_mlp(each)) for each in costs]
        whole_block, input_width = (
            mean(kept, "everything"),
            mean(inventory.hidden_widths, "input", "attention", "costly"),
        )
        attention_width = mean([each.attention_width for each in costs], "attention", "costly")
        n_layers = self.model.n_layers
        recomputed = (n_layers - self.blocks_keeping["everything"]) // layout.pipeline
        attention = (self.blocks_keeping["attention"] + self.blocks_keeping["costly"]) // layout.pipeline
        whole, partial = n_layers // layout.pipeline - recomputed, attention_width * attention
        if self.offloads_activations:
            on_host = input_width * recomputed + partial * (not strategy.compiles)
            values = Held(device=whole_block * max(1, whole * self.per_gather), host=on_host * self.per_gather)
        else:
            of_others = (input_width + partial / max(1, recomputed)) * max(0, recomputed - 1)
            values = Held(device=whole_block * max(1, whole) + of_others)
        return values * (self.micro_batch_tokens / self.geometry.pipeline_parts * self.compute_bytes / layout.tensor)

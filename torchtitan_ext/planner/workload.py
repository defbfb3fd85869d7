"""A job in round numbers, without a trace: enough for a lower bound on memory and for the step time. No torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

from torchtitan_ext.config.config import Config
from torchtitan_ext.config.load import with_values
from torchtitan_ext.extensions.activation_checkpoint import ActivationCheckpoint
from torchtitan_ext.extensions.lora import LoRA
from torchtitan_ext.extensions.offload import CPUOffload
from torchtitan_ext.extensions.tiling import Tiling
from torchtitan_ext.geometry import Geometry
from torchtitan_ext.models.args import ModelArgs

T = TypeVar("T")

_NF4_BYTES = 4.5 / 8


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


@dataclass(frozen=True)
class Part:
    """A block, or the embedding together with the output, before sharding."""

    trained: int  # parameters
    frozen_bytes: float


class Workload:
    def __init__(self, config: Config, model: ModelArgs, ranks: int) -> None:
        self.config, self.model = config, model
        self.geometry = Geometry.of(config, model, ranks)
        self.offload, self.lora = self._options(CPUOffload), self._options(LoRA)
        self.recompute, self.tile_tokens = self._options(ActivationCheckpoint), self._options(Tiling).tile_tokens
        layout, micro_batches = self.geometry.layout, self.geometry.micro_batches
        self.together = self.offload.micro_batches_together(micro_batches, pipelined=layout.pipeline > 1)
        self.groups = math.ceil(micro_batches / self.together)
        self.backwards = self.groups * self.geometry.pipeline_parts
        self.parks_activations = self.offload.activations or self.together > 1
        self.resident_layers = min(self.offload.resident_layers, model.n_layers) if self.offload.offloads_fast else 0
        self.compute_bytes = 4 if config.training.mixed_precision_param == "float32" else 2
        self.micro_batch_tokens = config.training.local_batch_size * config.training.seq_len
        self.share = 1 / (layout.shard * layout.tensor * layout.pipeline)  # of the parameters, on one rank

    def _options(self, kind: type[T]) -> T:
        return next(options for options in self.config.extensions if isinstance(options, kind))

    def with_settings(self, values: Mapping[str, Any]) -> Workload:
        return Workload(with_values(self.config, values), self.model, self.geometry.layout.ranks)

    @cached_property
    def block_parameters(self) -> int:
        return sum(map(math.prod, self.model.block_linear_shapes.values()))

    @cached_property
    def block(self) -> Part:
        if not self.lora.enable:
            return Part(self.block_parameters + 2 * self.model.dim, 0)
        adapters = sum(self.lora.rank * sum(self.model.block_linear_shapes[name]) for name in self.lora.adapted)
        frozen_bytes = _NF4_BYTES if self.lora.quantize_base == "nf4" else self.compute_bytes
        return Part(adapters, self.block_parameters * frozen_bytes)

    @cached_property
    def ends(self) -> Part:
        parameters = self.model.vocab_size * self.model.dim * (1 if self.model.tie_embeddings else 2) + self.model.dim
        return Part(0, parameters * self.compute_bytes) if self.lora.enable else Part(parameters, 0)

    @property
    def trained_parameters(self) -> int:
        return self.block.trained * self.model.n_layers + self.ends.trained

    @property
    def offloaded_weight_bytes(self) -> int:
        """Of one trained parameter, as FSDP holds it."""
        if self.offload.state == "compact":
            return 2
        return self.compute_bytes if self.offload.offloads_fast else 4

    def held_by(self, part: Part, is_resident: bool) -> Held:
        offload = self.offload
        is_resident = is_resident or not offload.enable
        weight = 4 if is_resident and offload.state == "exact" else self.offloaded_weight_bytes
        gradient = weight if self.backwards == 1 else 4
        state = 4 if offload.state == "compact" else 12 - weight
        weights = part.trained * weight + part.frozen_bytes
        if is_resident:
            return Held(device=weights + part.trained * (gradient + state)) * self.share
        held = Held(host=part.trained * (weight + gradient))
        held += Held(host=part.frozen_bytes) if offload.weights else Held(device=weights)
        held += Held(disk=part.trained * state) if offload.disk_path else Held(host=part.trained * state)
        return held * self.share

    @property
    def state(self) -> Held:
        """Weights, gradients and optimizer state."""
        resident, others = self.resident_layers, self.model.n_layers - self.resident_layers
        blocks = self.held_by(self.block, True) * resident + self.held_by(self.block, False) * others
        return blocks + self.held_by(self.ends, False)

    @property
    def floor(self) -> Held:
        """A lower bound on the peak, which has gathered weights and temporaries besides."""
        on_device = self.block.trained * self.resident_layers if self.offload.enable else self.trained_parameters
        is_fp32 = self.offload.state == "exact" or self.backwards > 1
        gradient_bytes = 4 * on_device * self.share * is_fp32  # these appear as the activations go
        return self.state + replace(self.activations, device=max(0, self.activations.device - gradient_bytes))

    @cached_property
    def activations(self) -> Held:
        """No more than backward needs."""
        model, layout = self.model, self.geometry.layout
        attention = 2 * (model.n_heads + model.n_kv_heads) * model.head_dim
        whole_block = 2 * model.dim + attention + (0 if self.tile_tokens else 3 * model.ffn_dim)
        tokens, blocks = self.micro_batch_tokens / self.geometry.pipeline_parts, model.n_layers // layout.pipeline
        if self.parks_activations:
            values = Held(device=whole_block, host=model.dim * blocks * self.together)
        else:
            kept = 0 if self.recompute.mode == "none" else blocks // self.recompute.every_nth
            values = Held(device=whole_block * max(1, blocks - kept) + model.dim * max(0, kept - 1))
        return values * (tokens * self.compute_bytes / layout.tensor)

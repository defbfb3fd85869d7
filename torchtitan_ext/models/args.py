"""The numbers that define a model. Imports no torch."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchtitan_ext.models.families import DEFAULT_FAMILY, family_named
from torchtitan_ext.models.spec import ModelSpec, name_in_block


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3.1's stretch of the low frequencies."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_seq_len: int = 8192


@dataclass(frozen=True)
class ModelArgs:
    dim: int
    n_layers: int
    n_heads: int
    n_kv_heads: int
    head_dim: int
    ffn_dim: int
    vocab_size: int
    tie_embeddings: bool = False
    norm_eps: float = 1e-5
    rope_theta: float = 500_000.0
    rope_scaling: RopeScaling | None = None
    max_seq_len: int = 8192
    family: str = DEFAULT_FAMILY

    @staticmethod
    def from_json(recorded: Mapping[str, Any]) -> ModelArgs:
        """The inverse of `asdict`. It imports the family."""
        scaling = recorded["rope_scaling"] and RopeScaling(**recorded["rope_scaling"])
        values: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in recorded.items()}
        values["rope_scaling"] = scaling
        return family_named(recorded.get("family", DEFAULT_FAMILY)).args_type(**values)

    def with_rope_scaling(self, factor: float) -> ModelArgs:
        return replace(self, rope_scaling=RopeScaling(factor) if factor > 1 else None)

    @property
    def spec(self) -> ModelSpec:
        """Of the plain model, which no extension has touched."""
        return _plain_spec(self)

    @property
    def block_linear_shapes(self) -> dict[str, tuple[int, ...]]:
        """(out, in) of each linear layer in the first block."""
        return {name_in_block(each.module): each.shape for each in self.spec.blocks[0] if each.is_block_matrix}

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight by name, in forward order."""
        return dict(self.spec.shapes)

    @property
    def parameter_count(self) -> int:
        return sum(each.numel for each in self.spec.parameters.values())

    def flops_per_token(self, seq_len: int) -> int:
        """If every weight is trained."""
        return self.spec.flops_per_token(seq_len)


@functools.lru_cache(maxsize=16)
def _plain_spec(args: ModelArgs) -> ModelSpec:
    return family_named(args.family).spec(args)

"""The sizes at which a model calls the fused kernels. Imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass

from torchtitan_ext.kernels.twins import COMMON_TWINS, TWINS, Twin
from torchtitan_ext.models.args import ModelArgs


@dataclass(frozen=True)
class DeltaNetSizes:
    key_heads: int = 2
    key_dim: int = 32
    value_heads: int = 4
    value_dim: int = 16
    conv_taps: int = 4

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim


@dataclass(frozen=True)
class Sizes:
    """One rank's widths, and the model's variants. Kernels are compiled for them, so the check runs what will train."""

    dim: int = 192
    ffn_dim: int = 528
    n_heads: int = 4
    n_kv_heads: int = 2
    head_dim: int = 64
    vocab_size: int = 9000
    sequences: int = 2
    tokens: int = 11
    is_gelu: bool = False
    qk_norm: bool = False
    zero_centered_norms: bool = False
    has_window: bool = False
    attention_scale: float | None = None
    delta_net: DeltaNetSizes | None = None

    @classmethod
    def of(cls, model: ModelArgs, tensor_ranks: int = 1, logits_ranks: int = 1) -> "Sizes":
        return cls(
            dim=model.dim,
            ffn_dim=model.ffn_dim // tensor_ranks,
            n_heads=model.n_heads // tensor_ranks,
            n_kv_heads=model.n_kv_heads // tensor_ranks,
            head_dim=model.head_dim,
            vocab_size=model.vocab_size // logits_ranks,
            is_gelu=model.activation == "gelu_tanh",
            qk_norm=model.qk_norm,
            zero_centered_norms=model.zero_centered_norms,
            has_window=any(model.window_pattern),
            attention_scale=model.attention_scale,
        )


def twins_for(kinds: Iterable[Sizes]) -> tuple[Twin, ...]:
    """Those that a model of these sizes has a use for."""
    return TWINS if any(sizes.delta_net for sizes in kinds) else COMMON_TWINS

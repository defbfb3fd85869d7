"""The sizes at which a model calls the fused kernels. Imports no torch."""

from dataclasses import dataclass

from torchtitan_ext.models.args import ModelArgs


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

"""The numbers that define a Llama. Imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass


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

    @property
    def block_linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(out, in) of each linear layer in a block."""
        q_dim, kv_dim = self.n_heads * self.head_dim, self.n_kv_heads * self.head_dim
        return {
            "attention.wq": (q_dim, self.dim),
            "attention.wk": (kv_dim, self.dim),
            "attention.wv": (kv_dim, self.dim),
            "attention.wo": (self.dim, q_dim),
            "feed_forward.w1": (self.ffn_dim, self.dim),
            "feed_forward.w2": (self.dim, self.ffn_dim),
            "feed_forward.w3": (self.ffn_dim, self.dim),
        }

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight by name, in forward order. A tied model has no `output.weight`."""
        block = {"attention_norm": (self.dim,), "ffn_norm": (self.dim,), **self.block_linear_shapes}
        shapes: dict[str, tuple[int, ...]] = {"tok_embeddings.weight": (self.vocab_size, self.dim)}
        for layer in range(self.n_layers):
            shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes["norm.weight"] = (self.dim,)
        if not self.tie_embeddings:
            shapes["output.weight"] = (self.vocab_size, self.dim)
        return shapes

    @property
    def parameter_count(self) -> int:
        return sum(math.prod(shape) for shape in self.weight_shapes.values())

    def flops_per_token(self, seq_len: int, trained: Mapping[str, int] | None = None) -> int:
        """Forward and backward, by torchtitan's convention: no recomputation, and attention not halved.

        `trained` has the size of each parameter that gets a gradient, adapters included. By default all weights do.
        """
        weights = {name: math.prod(shape) for name, shape in self.weight_shapes.items()}
        trained = weights if trained is None else trained
        lookup_only = "" if self.tie_embeddings else "tok_embeddings.weight"
        # Each is multiplied in forward, again for its input's gradient, and a third time if it has one of its own.
        multiplied = sum(
            size * (2 + (name in trained)) for name, size in {**weights, **trained}.items() if name != lookup_only
        )
        return 2 * multiplied + 12 * self.n_layers * self.n_heads * self.head_dim * seq_len

"""The published sizes of Llama, so that building or planning one needs no download."""

import math
from dataclasses import replace

from torchtitan_ext.config.sections.model import ModelOptions
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs, RopeScaling


def _llama3(dim: int, n_layers: int, n_heads: int, n_kv_heads: int, ffn_dim: int) -> ModelArgs:
    return ModelArgs(dim, n_layers, n_heads, n_kv_heads, dim // n_heads, ffn_dim, vocab_size=128_256)


def _llama3_1(*size: int) -> ModelArgs:
    return replace(_llama3(*size), rope_scaling=RopeScaling(8.0), max_seq_len=131_072)


def _llama3_2(*size: int) -> ModelArgs:
    return replace(_llama3_1(*size), rope_scaling=RopeScaling(32.0), tie_embeddings=True)


def _llama2(*size: int) -> ModelArgs:
    return replace(_llama3(*size), vocab_size=32_000, rope_theta=10_000.0, max_seq_len=4096)


_DEBUG = replace(_llama3_1(256, 6, 16, 16, 768), vocab_size=2048)
_8B = (4096, 32, 32, 8, 14336)
_70B = (8192, 80, 64, 8, 28672)

FLAVORS: dict[str, dict[str, ModelArgs]] = {
    "llama3": {
        "debugmodel": _DEBUG,
        "1B": _llama3_2(2048, 16, 32, 8, 8192),
        "3B": _llama3_2(3072, 28, 24, 8, 8192),
        "8B": _llama3_1(*_8B),
        "70B": _llama3_1(*_70B),
        "405B": _llama3_1(16384, 126, 128, 8, 53248),
        "3.0-8B": _llama3(*_8B),
        "3.0-70B": _llama3(*_70B),
    },
    "llama2": {
        "debugmodel": _DEBUG,
        "7B": _llama2(4096, 32, 32, 32, 11008),
        "13B": _llama2(5120, 40, 40, 40, 13824),
        "70B": _llama2(*_70B),
    },
    "codellama": {
        "debugmodel": _DEBUG,
        "34B": replace(_llama2(8192, 48, 64, 8, 22016), rope_theta=1_000_000.0, max_seq_len=16_384),
    },
}


def flavor_args(model: ModelOptions, tokenizer_vocab_size: int | None = None) -> ModelArgs:
    """The flavor, with the sizes that the user set in place of its own."""
    if (refusal := model.unknown_flavor()) is not None:
        raise UserError(f"{refusal.key}: {refusal.message}")
    flavor = FLAVORS[model.family][model.size]
    if flavor is _DEBUG:
        flavor = replace(flavor, vocab_size=max(flavor.vocab_size, tokenizer_vocab_size or 0))
    args = replace(flavor, **model.size_overrides)
    if factor := model.rope_scaling_factor:
        args = replace(args, rope_scaling=RopeScaling(factor) if factor > 1 else None)

    if args.dim % (2 * args.n_heads):
        raise UserError(
            f"model.dim ({args.dim}) must be a multiple of twice model.n_heads ({args.n_heads}), "
            "since each head rotates its values in pairs. Change either."
        )
    if model.n_kv_heads is None:
        grouped = flavor.n_kv_heads < flavor.n_heads
        args = replace(args, n_kv_heads=math.gcd(args.n_heads, flavor.n_kv_heads) if grouped else args.n_heads)
    elif args.n_heads % args.n_kv_heads:
        raise UserError(f"model.n_kv_heads ({args.n_kv_heads}) must divide model.n_heads ({args.n_heads}).")
    return replace(args, head_dim=args.dim // args.n_heads)

"""The published sizes of Llama, so that building or planning one needs no download."""

import re
from dataclasses import replace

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
_LONG_NAMES = {"3.2-1B": "1B", "3.2-3B": "3B", "3.1-8B": "8B", "3.1-70B": "70B", "3.1-405B": "405B"}

# Meta's own names, which mirrors keep. Anything added to one may mean another vocabulary or depth.
_HUB_NAME = re.compile(
    r"[\w.-]+/(?:meta-)?(?P<code>code)?llama-(?:(?P<version>[23](?:\.\d)?)-)?(?P<size>\d+)b"
    r"(?:-(?:instruct|chat|python))?(?:-hf)?",
    re.IGNORECASE,
)


def flavor_name(name: str, flavor: str) -> tuple[str, str]:
    return ("llama3", _LONG_NAMES.get(flavor, flavor)) if name in ("llama", "llama3") else (name, flavor)


def published(hub_id: str) -> ModelArgs | None:
    if (name := _HUB_NAME.fullmatch(hub_id)) is None or bool(name["code"]) == bool(name["version"]):
        return None
    release = "codellama" if name["code"] else f"llama{name['version'][0]}"
    return FLAVORS[release].get(f"{'3.0-' if name['version'] == '3' else ''}{name['size']}B")

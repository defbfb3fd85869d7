"""Qwen2 has biases on its queries, keys and values. Imports no torch."""

from dataclasses import replace
from typing import Any

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.hf.settings import Settings
from torchtitan_ext.models.standard import StandardFamily, debug_sizes, window_settings


def _size(dim: int, n_layers: int, n_heads: int, n_kv_heads: int, ffn_dim: int, is_small: bool = False) -> ModelArgs:
    sizes = dim, n_layers, n_heads, n_kv_heads, dim // n_heads, ffn_dim, 151_936 if is_small else 152_064
    return ModelArgs(*sizes, tie_embeddings=is_small, norm_eps=1e-6, rope_theta=1e6, max_seq_len=32_768, qkv_bias=True)


_SIZES = {
    "0.5B": _size(896, 24, 14, 2, 4864, is_small=True),
    "1.5B": _size(1536, 28, 12, 2, 8960, is_small=True),
    "3B": _size(2048, 36, 16, 2, 11008, is_small=True),
    "7B": _size(3584, 28, 28, 4, 18944),
    "14B": _size(5120, 48, 40, 8, 13824),
    "32B": _size(5120, 64, 40, 8, 27648),
    "72B": _size(8192, 80, 64, 8, 29568),
}


class Qwen2Family(StandardFamily):
    flavors = {"qwen2": {"debugmodel": debug_sizes(_SIZES["7B"]), **_SIZES}}
    hub_names = {r"qwen2(?:\.5)?(?:-coder)?-([\d.]+b)(?:-instruct)?": r"\1"}
    model_types, hf_class = ("qwen2",), "Qwen2ForCausalLM"
    hf_defaults: dict[str, Any] = {"num_key_value_heads": 32, "max_position_embeddings": 32_768}
    hf_defaults |= {"sliding_window": 4096, "max_window_layers": 28}
    # transformers reads neither key here.
    hf_required = {key: allowed for key, allowed in StandardFamily.hf_required.items() if not key.endswith("_bias")}

    def flavor_name(self, name: str, flavor: str) -> tuple[str, str]:
        return "qwen2" if name == "qwen2.5" else name, flavor

    def read_particulars(self, args: ModelArgs, settings: Settings) -> ModelArgs:
        return replace(args, qkv_bias=True, window_pattern=_upper_layers_window(settings))

    def write_particulars(self, args: ModelArgs) -> dict[str, Any]:
        return window_settings(args) | {"use_sliding_window": any(args.window_pattern)}


def _upper_layers_window(settings: Settings) -> tuple[int | None, ...]:
    """Published models give a window's size, but leave it switched off."""
    if not (settings.get("use_sliding_window") and settings["sliding_window"]):
        return Settings(settings, sliding_window=None).window_pattern([False] * len(settings.layers))
    return settings.window_pattern([layer >= settings["max_window_layers"] for layer in settings.layers])

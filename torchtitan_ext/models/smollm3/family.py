"""SmolLM3 leaves RoPE out of every fourth block. Imports no torch."""

from dataclasses import replace
from typing import Any

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.hf.settings import Settings, as_pattern
from torchtitan_ext.models.standard import StandardFamily, debug_sizes, window_settings

_3B = ModelArgs(2048, 36, 16, 4, 128, 11008, 128_256, True, 1e-6, 5e6, rope_pattern=(True, True, True, False))
_3B = replace(_3B, max_seq_len=65_536)


class SmolLM3Family(StandardFamily):
    flavors = {"smollm3": {"debugmodel": debug_sizes(_3B), "3B": _3B}}
    hub_names = {r"smollm3-3b(?:-base)?": "3B"}
    model_types, hf_class = ("smollm3",), "SmolLM3ForCausalLM"
    hf_defaults = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "default_theta": 2e6,
        "tie_word_embeddings": True,
        "pad_token_id": 128_004,
    }

    def read_particulars(self, args: ModelArgs, settings: Settings) -> ModelArgs:
        interval = settings.count("no_rope_layer_interval", 4)
        by_interval = [(layer + 1) % interval != 0 for layer in settings.layers]
        has_rope = [bool(flag) for flag in settings.by_layer("no_rope_layers", (0, 1), by_interval)]  # despite its name
        is_windowed = bool(settings.get("use_sliding_window") and settings.get("sliding_window"))
        windows = settings.window_pattern([is_windowed and not rotates for rotates in has_rope])
        return replace(args, rope_pattern=as_pattern(has_rope), window_pattern=windows)

    def write_particulars(self, args: ModelArgs) -> dict[str, Any]:
        has_rope = [int(args.has_rope(layer)) for layer in range(args.n_layers)]
        return window_settings(args) | {"use_sliding_window": any(args.window_pattern), "no_rope_layers": has_rope}

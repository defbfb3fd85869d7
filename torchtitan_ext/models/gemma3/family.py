"""Gemma 3, alone or as the text half of a model that also sees images. Imports no torch."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchtitan_ext.models.args import LinearScaling, ModelArgs, Scaling
from torchtitan_ext.models.hf.settings import FULL, SLIDING, Settings
from torchtitan_ext.models.standard import StandardFamily, debug_sizes, window_settings

_GEMMA: dict[str, Any] = {
    "qk_norm": True,
    "activation": "gelu_tanh",
    "branch_norms": True,
    "zero_centered_norms": True,
    "scales_embeddings": True,
}


def _small(dim: int, n_layers: int, ffn_dim: int) -> ModelArgs:
    args = ModelArgs(dim, n_layers, 4, 1, 256, ffn_dim, 262_144, True, 1e-6, 1e6, max_seq_len=32_768, **_GEMMA)
    return replace(args, window_pattern=(*[512] * 5, None), window_rope_theta=1e4)


def _large(dim: int, n_layers: int, n_heads: int, head_dim: int, ffn_dim: int) -> ModelArgs:
    args = replace(_small(dim, n_layers, ffn_dim), n_heads=n_heads, n_kv_heads=n_heads // 2, head_dim=head_dim)
    args = replace(args, vocab_size=262_208, window_pattern=(*[1024] * 5, None))
    return replace(args, rope_scaling=LinearScaling(8.0), max_seq_len=131_072)


_SIZES = {
    "270M": _small(640, 18, 2048),
    "1B": _small(1152, 26, 6912),
    "4B": _large(2560, 34, 8, 256, 10240),
    "12B": _large(3840, 48, 16, 256, 15360),
    "27B": replace(_large(5376, 62, 32, 128, 21504), attention_scale_dim=168),
}


class Gemma3Family(StandardFamily):
    flavors = {"gemma3": {"debugmodel": debug_sizes(_SIZES["4B"]), **_SIZES}}
    hub_names = {r"gemma-3-(\d+[mb])(?:-it|-pt)?": r"\1"}
    model_types, hf_class = ("gemma3_text", "gemma3"), "Gemma3ForCausalLM"
    hf_defaults = {  # the published files leave out whatever equals these
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "default_theta": 1e6,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    }
    hf_required = {
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "attention_bias": (False,),
        "attention_dropout": (0,),
        "attn_logit_softcapping": (None,),
        "final_logit_softcapping": (None,),
        "use_bidirectional_attention": (False,),
    }

    def rope_scaling(self, args: ModelArgs, factor: float) -> Scaling:
        return LinearScaling(factor)

    def text_config(self, config: Mapping[str, Any]) -> Mapping[str, Any]:
        if config.get("model_type") != "gemma3":
            return config
        text = {key: value for key, value in (config.get("text_config") or {}).items() if key != "model_type"}
        return text | {"tie_word_embeddings": config.get("tie_word_embeddings", text.get("tie_word_embeddings", True))}

    def text_name(self, stored_name: str) -> str | None:
        if re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", stored_name):
            return None
        name = re.sub(r"^language_model\.lm_head\b", "lm_head", stored_name)
        return re.sub(r"^(model\.)?language_model\.(model\.)?", "model.", name)

    def from_hf_config(self, config: Mapping[str, Any]) -> ModelArgs:
        text = self.text_config(config)
        ropes = text.get("rope_parameters") or {}
        if not ropes.keys() <= {FULL, SLIDING}:
            raise ValueError(f"rope_parameters has other keys than {FULL} and {SLIDING}")
        args = super().from_hf_config({**text, "rope_parameters": ropes.get(FULL)})
        local = Settings({"rope_theta": text.get("rope_local_base_freq"), **(ropes.get(SLIDING) or {})})
        local.require("rope_type", "default")
        local.require("partial_rotary_factor", 1)
        hf_body = args.hf_body if text is config else "model.language_model"
        return replace(args, window_rope_theta=local.number("rope_theta", 1e4), hf_body=hf_body)

    def read_particulars(self, args: ModelArgs, settings: Settings) -> ModelArgs:
        period = settings.count("sliding_window_pattern", 6)
        windows = settings.window_pattern([(layer + 1) % period != 0 for layer in settings.layers])
        scale_dim = settings.number("query_pre_attn_scalar")
        own_scale_dim = None if scale_dim == args.head_dim else scale_dim
        return replace(args, window_pattern=windows, attention_scale_dim=own_scale_dim, **_GEMMA)

    def write_particulars(self, args: ModelArgs) -> dict[str, Any]:
        windows = window_settings(args)
        return windows | {
            "sliding_window": windows["sliding_window"] or args.max_seq_len,  # transformers needs one, used or not
            "rope_local_base_freq": args.window_rope_theta,
            "query_pre_attn_scalar": round(args.attention_scale_dim or args.head_dim),
        }

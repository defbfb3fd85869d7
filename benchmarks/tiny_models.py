"""A tiny, awkward model of any type that transformers has, from that type's default config."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCAB_SIZE, LAYERS, WIDTH, HEADS, HEAD_WIDTH = 389, 4, 48, 4, 12
MAX_PARAMETERS = 20_000_000  # some configs ignore small sizes

# By a pattern of the setting's name. The first that matches holds.
_SIZES: dict[str, Any] = {
    r".*(dropout|pdrop|layerdrop|jitter_noise|drop_rate|dropout_prob|dropout_rate|drop_path_rate)": 0.0,
    r"vocab_size.*": VOCAB_SIZE,
    r"(num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|depth|num_decoder_layers)": LAYERS,
    r"(hidden_size|n_embd|d_model|dim|emb_dim|embed_dim|embedding_size|word_embed_proj_dim|out_hidden_size)": WIDTH,
    r"(num_attention_heads|n_heads?|num_heads|attention_heads|(de|en)coder_attention_heads)": HEADS,
    r"(.*_)?(num_key_value_heads|num_kv_heads|num_global_key_value_heads)": 2,
    r"(head_dim|global_head_dim|kv_channels|attention_head_dim|swa_head_dim)": HEAD_WIDTH,
    r"(.*_)?(moe|expert|shared).*(intermediate_size|ffn_hidden_size).*": 20,
    r"(.*_)?(intermediate_size.*|ffn_dim|n_inner|ffn_hidden_size|dff|d_ff)": 76,
    r"(num_experts_per_tok|top_k_experts|moe_topk|moe_k|experts_per_token|moe_top_k|num_experts_per_token)": 2,
    r"(num_(local_)?experts|n_routed_experts|moe_num_experts)": 6,
    r"(n_group|topk_group|n_shared_experts|first_k_dense_replace|n_groups|mamba_n_groups|num_dense_layers)": 1,
    r"(sliding_window|window_size|attention_window_size)": 5,
    r"(q_lora_rank|kv_lora_rank|hidden_size_per_layer_input|mamba_d_state|ssm_state_size|state_size)": 8,
    r"(qk_nope_head_dim|v_head_dim|linear_(key|value)_head_dim|index_head_dim)": 8,
    r"(qk_rope_head_dim|rotary_dim|linear_num_value_heads|index_n_heads)": 4,
    r"linear_num_key_heads": 2,
    r"(mamba_n_heads|mamba_num_heads|n_mamba_heads)": 8,
    r"(mamba_d_head|mamba_head_dim|mamba_headdim)": 12,
    r"mamba_d_ssm": 96,
    r"(mamba_)?chunk_size": 8,
    r"(max_position_embeddings|n_positions|max_seq_len)": 256,
    r"(num_nextn_predict_layers|num_mtp_layers)": 0,
    r"is_decoder": True,
    r"is_encoder_decoder": False,
}
_LATENT_ATTENTION = {"num_key_value_heads": HEADS, "head_dim": 4}
_GEMMA_4 = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
# A delta net's first outputs are nearly zero. With the usual eps, their norm would magnify fp32's rounding.
_DELTA_NET = {"rms_norm_eps": 1e-2}
_HALF_LINEAR = _DELTA_NET | {"layer_types": ["linear_attention", "full_attention"] * 2}
# What the patterns cannot know. None leaves a setting to be worked out.
_PARTICULARS: dict[str, dict[str, Any]] = {
    "gemma4_text": _GEMMA_4 | {"final_logit_softcapping": 3.0, "global_head_dim": 16},
    "gemma3n_text": _GEMMA_4,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "stablelm": {"partial_rotary_factor": 0.5},
    "kolibri1_1": {"head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0, "residual_multiplier": 0.7},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "qwen4_moe_text": _DELTA_NET,
    "qwen3_5_text": _HALF_LINEAR,
    "qwen3_5_moe_text": _HALF_LINEAR,
}


def tiny_config(model_type: str, **settings: Any) -> Any:
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_small_settings(default) | settings)


def _small_settings(default: Any) -> dict[str, Any]:
    values, small = default.to_dict(), {}
    for name, value in values.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), ...)
        if isinstance(inner := vars(default).get(name), transformers.PreTrainedConfig):
            small[name] = type(inner)(**_small_settings(inner))
        elif size is not ... and (isinstance(value, int | float) or (value is None and _needs_value(name, values))):
            small[name] = 0 if size == 0 and type(value) is int else size
        elif re.fullmatch(r".*token_(id|index)", name) and (isinstance(value, list) or (value or 0) >= VOCAB_SIZE):
            small[name] = 1 if name[:3] in ("bos", "eos", "pad") else VOCAB_SIZE - 1 - len(small) % 5
        elif name in ("rope_parameters", "rope_scaling") and "mrope_section" in (value or ()):
            small[name] = {**value, "mrope_section": [2, 2, 2], "partial_rotary_factor": 1.0}
    if "kv_lora_rank" in values:
        small |= {name: size for name, size in _LATENT_ATTENTION.items() if name in values}
    return small | _PARTICULARS.get(default.model_type, {})


def _needs_value(name: str, values: dict[str, Any]) -> bool:
    """A dense model that could have experts is left dense."""
    return "experts" not in name or "n_routed_experts" in values


def auto_class(model_type: str) -> Any:
    is_multimodal = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM


def save_tiny_model(model_type: str, folder: Path, **settings: Any) -> Path:
    """Every weight and stored buffer is moved off its usual start, so that none can be mixed up unnoticed."""
    config = tiny_config(model_type, **settings)
    with torch.device("meta"):
        if (numel := auto_class(model_type).from_config(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"it keeps {numel:,} parameters")
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # at its usual start, a state is forgotten within a token or two
            parameter.data.fill_(-2)
        elif name.endswith("q_norm.weight") and model_type.startswith("gemma4"):
            parameter.data.fill_(0.3)  # it has no other scale on its scores, and sharp ones magnify fp32's rounding
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        if tensor.is_floating_point() and (tensor.requires_grad or tensor.ndim == 1):  # a larger buffer may be a mask
            tensor.data.copy_((tensor + 0.1 * torch.randn_like(tensor)).bfloat16())  # as published weights are rounded
    model.save_pretrained(folder)
    return folder


def load_model(folder: Path) -> Any:
    """On transformers' plainest code, as the oracle."""
    model_type = transformers.AutoConfig.from_pretrained(folder).model_type
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "dtype": torch.float32}
    model = auto_class(model_type).from_pretrained(folder, **plain)
    with torch.device("meta"):  # loading forgets that a model freezes a weight, such as a table of sines
        for name, parameter in type(model)(model.config).named_parameters():
            model.get_parameter(name).requires_grad_(parameter.requires_grad)
    return model

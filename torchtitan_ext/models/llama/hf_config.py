"""Llama's config.json, to and from `ModelArgs`."""

from collections.abc import Mapping
from typing import Any

from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs, RopeScaling


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """RoPE's settings as transformers 5 spells them, whichever version wrote the file."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta") or 10_000.0
    return {"rope_theta": theta, "rope_type": rope.get("type", "default"), **rope}


def _difference_from_llama(config: Mapping[str, Any]) -> str | None:
    rope = _rope(config)
    if config.get("attention_bias") or config.get("mlp_bias"):
        return "its linear layers have biases, and Llama's have none"
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"its activation is {config['hidden_act']!r}, and Llama's is 'silu'"
    if rope["rope_type"] not in ("default", "llama3"):
        return f"its RoPE type is {rope['rope_type']!r}, and only 'default' and 'llama3' are supported"
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        return "its RoPE rotates a part of each head, and Llama's rotates all of it"
    return None


def from_hf_config(config: Mapping[str, Any]) -> ModelArgs:
    def count(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        if not isinstance(value, int) or value <= 0:
            raise ValueError(f"{key} is {value!r}, not a positive integer")
        return value

    if difference := _difference_from_llama(config):
        raise UserError(difference)
    dim, n_heads, rope = count("hidden_size"), count("num_attention_heads"), _rope(config)
    scaling = None
    if rope["rope_type"] == "llama3":
        factor, low, high = (float(rope[key]) for key in ("factor", "low_freq_factor", "high_freq_factor"))
        scaling = RopeScaling(factor, low, high, int(rope["original_max_position_embeddings"]))
    return ModelArgs(  # the defaults are those of transformers' LlamaConfig
        dim=dim,
        n_layers=count("num_hidden_layers"),
        n_heads=n_heads,
        n_kv_heads=count("num_key_value_heads", n_heads),
        head_dim=count("head_dim", dim // n_heads),
        ffn_dim=count("intermediate_size"),
        vocab_size=count("vocab_size"),
        tie_embeddings=bool(config.get("tie_word_embeddings", False)),
        norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        rope_theta=float(rope["rope_theta"]),
        rope_scaling=scaling,
        max_seq_len=count("max_position_embeddings", 2048),
    )


def hf_config(args: ModelArgs) -> dict[str, Any]:
    """config.json, spelled as transformers 4 does: version 5 and the inference servers read that too."""
    scaling = args.rope_scaling and {
        "rope_type": "llama3",
        "factor": args.rope_scaling.factor,
        "low_freq_factor": args.rope_scaling.low_freq_factor,
        "high_freq_factor": args.rope_scaling.high_freq_factor,
        "original_max_position_embeddings": args.rope_scaling.original_seq_len,
    }
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": args.dim,
        "num_hidden_layers": args.n_layers,
        "num_attention_heads": args.n_heads,
        "num_key_value_heads": args.n_kv_heads,
        "head_dim": args.head_dim,
        "intermediate_size": args.ffn_dim,
        "vocab_size": args.vocab_size,
        "tie_word_embeddings": args.tie_embeddings,
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
        "rms_norm_eps": args.norm_eps,
        "rope_theta": args.rope_theta,
        "rope_scaling": scaling,
        "max_position_embeddings": args.max_seq_len,
    }

"""Hugging Face's config.json, to and from `ModelArgs`. Imports no torch."""

from typing import Any

from torchtitan_ext.config.limits import MAX_LAYERS
from torchtitan_ext.errors import UserError, shell_word
from torchtitan_ext.models.args import ModelArgs, RopeScaling
from torchtitan_ext.models.hub import ModelFiles, read_json


def read_architecture(files: ModelFiles) -> ModelArgs:
    path = files.find("config.json")
    if path is None:
        raise UserError(f"{files.location} has no config.json. {_advice_without_config(files)}")
    config = read_json(path)
    try:
        if (difference := _difference_from_llama(config)) is not None:
            raise UserError(f"{files.location} cannot be loaded: {difference}.")
        return _from_config(config)
    except KeyError as error:
        raise UserError(f"{path} lacks the key {error}. Add it, or download the file again.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path} has a bad value ({error}). Mend it, or download the file again.") from None


def _advice_without_config(files: ModelFiles) -> str:
    if files.find("params.json"):
        return (
            "It is in Meta's own format. Give the model's hub id instead, or convert it in a clone of transformers: "
            f"python src/transformers/models/llama/convert_llama_weights_to_hf.py --input_dir "
            f"{shell_word(files.location)} --llama_version VERSION --model_size SIZE --output_dir FOLDER"
        )
    if files.find("adapter_config.json"):
        return "It is a PEFT adapter. Merge it into its base model first, as `torchtitan-ext export --merge` does."
    return "Check the spelling, and give a Hugging Face model; `torchtitan-ext export` makes one from a run."


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """RoPE's settings as transformers 5 spells them, whichever version wrote the file."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta") or 10_000.0
    return {"rope_theta": theta, "rope_type": rope.get("type", "default"), **rope}


def _difference_from_llama(config: dict[str, Any]) -> str | None:
    rope = _rope(config)
    if config.get("model_type") != "llama":
        return f"its model_type is {config.get('model_type')!r}, and only 'llama' is supported"
    if config.get("quantization_config"):
        return "its weights are quantised. Use the unquantised model, with lora.quantize_base = 'nf4' for QLoRA"
    if config.get("attention_bias") or config.get("mlp_bias"):
        return "its linear layers have biases, and Llama's have none"
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"its activation is {config['hidden_act']!r}, and Llama's is 'silu'"
    if rope["rope_type"] not in ("default", "llama3"):
        return f"its RoPE type is {rope['rope_type']!r}, and only 'default' and 'llama3' are supported"
    if (rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1) != 1:
        return "its RoPE rotates a part of each head, and Llama's rotates all of it"
    return None


def _from_config(config: dict[str, Any]) -> ModelArgs:
    def count(key: str, default: int | None = None) -> int:
        value = config[key] if default is None else config.get(key) or default
        if not isinstance(value, int) or value <= 0:
            raise ValueError(f"{key} is {value!r}, not a positive integer")
        return value

    if count("num_hidden_layers") > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is above {MAX_LAYERS:,}")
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


def hf_config(args: ModelArgs, dtype: str) -> dict[str, Any]:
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
        "torch_dtype": dtype,
    }

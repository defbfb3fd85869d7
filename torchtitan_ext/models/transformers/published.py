"""The sizes of well-known models, as a config.json has them, so that planning one needs no download."""

import re
from typing import Any

_QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
}
_GEMMA4_31B = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 60,
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "vocab_size": 262144,
    "tie_word_embeddings": True,
    "max_position_embeddings": 262144,
}
_BY_NAME: dict[str, dict[str, Any]] = {r"Qwen3\.5-27B": _QWEN3_5_27B, r"gemma-4-31B(-it)?": _GEMMA4_31B}


def published_config(hub_id: str) -> dict[str, Any] | None:
    """Of the language model alone. Mirrors keep the makers' names, and anything added to one may mean other sizes."""
    found = (config for name, config in _BY_NAME.items() if re.fullmatch(rf"[\w.-]+/{name}", hub_id, re.IGNORECASE))
    return next(found, None)

"""Mistral may have a sliding window, and heads that are not dim / n_heads wide. Imports no torch."""

from dataclasses import replace
from typing import Any

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.hf.settings import Settings
from torchtitan_ext.models.standard import StandardFamily, debug_sizes, window_settings


def _size(dim: int, n_layers: int, ffn_dim: int, vocab_size: int, rope_theta: float) -> ModelArgs:
    return ModelArgs(dim, n_layers, 32, 8, 128, ffn_dim, vocab_size, rope_theta=rope_theta, max_seq_len=32_768)


_SIZES = {
    "7B": _size(4096, 32, 14336, 32_768, 1e6),
    "7B-v0.1": replace(_size(4096, 32, 14336, 32_000, 1e4), window_pattern=(4096,)),
    "7B-v0.2": _size(4096, 32, 14336, 32_000, 1e6),
    "12B": replace(_size(5120, 40, 14336, 131_072, 1e6), max_seq_len=131_072),
    "24B": _size(5120, 40, 32768, 131_072, 1e8),
}


class MistralFamily(StandardFamily):
    flavors = {"mistral": {"debugmodel": debug_sizes(_SIZES["7B-v0.1"]), **_SIZES}}
    hub_names = {
        r"mistral-7b(?:-instruct)?-v0\.3": "7B",
        r"mistral-7b(?:-instruct)?-(v0\.[12])": r"7B-\1",
        r"mistral-nemo-(?:base|instruct)-2407": "12B",
        r"mistral-small-24b-(?:base|instruct)-2501": "24B",
    }
    model_types, hf_class = ("mistral",), "MistralForCausalLM"
    hf_defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}

    def read_particulars(self, args: ModelArgs, settings: Settings) -> ModelArgs:
        has_window = [settings["sliding_window"] is not None] * args.n_layers
        return replace(args, window_pattern=settings.window_pattern(has_window))

    def write_particulars(self, args: ModelArgs) -> dict[str, Any]:
        written = window_settings(args)
        if len(args.window_pattern) == 1:  # given this key, transformers loads the model with another class
            del written["layer_types"]
        return written

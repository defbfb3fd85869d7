"""Qwen3 is Qwen2 with a norm on each head's query and key, in place of the biases. Imports no torch."""

from dataclasses import replace

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.hf.settings import Settings
from torchtitan_ext.models.qwen2.family import Qwen2Family
from torchtitan_ext.models.standard import StandardFamily, debug_sizes


def _size(dim: int, n_layers: int, n_heads: int, ffn_dim: int, is_tied: bool = False) -> ModelArgs:
    sizes = dim, n_layers, n_heads, 8, 128, ffn_dim, 151_936
    return ModelArgs(*sizes, tie_embeddings=is_tied, norm_eps=1e-6, rope_theta=1e6, max_seq_len=32_768, qk_norm=True)


_SIZES = {
    "0.6B": _size(1024, 28, 16, 3072, is_tied=True),
    "1.7B": _size(2048, 28, 16, 6144, is_tied=True),
    "4B": _size(2560, 36, 32, 9728, is_tied=True),
    "8B": _size(4096, 36, 32, 12288),
    "14B": _size(5120, 40, 40, 17408),
    "32B": _size(5120, 64, 64, 25600),
}


class Qwen3Family(Qwen2Family):
    flavors = {"qwen3": {"debugmodel": debug_sizes(_SIZES["8B"]), **_SIZES}}
    hub_names = {r"qwen3-([\d.]+b)(?:-base|-(?:instruct|thinking)-2507)?": r"\1"}
    model_types, hf_class = ("qwen3",), "Qwen3ForCausalLM"
    hf_defaults = Qwen2Family.hf_defaults | {"head_dim": 128}
    hf_required = dict(StandardFamily.hf_required)

    def read_particulars(self, args: ModelArgs, settings: Settings) -> ModelArgs:
        return replace(super().read_particulars(args, settings), qkv_bias=False, qk_norm=True)

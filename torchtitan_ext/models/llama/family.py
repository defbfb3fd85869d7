"""Llama's parameters, here and in Hugging Face. Imports no torch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.family import ModelFamily
from torchtitan_ext.models.llama import flavors, hf_config
from torchtitan_ext.models.spec import ParameterSpec, Role

if TYPE_CHECKING:
    from torchtitan_ext.models.decoder import Decoder


class LlamaFamily(ModelFamily):
    flavor_name, published = staticmethod(flavors.flavor_name), staticmethod(flavors.published)
    flavors = flavors.FLAVORS
    model_types = ("llama",)
    from_hf_config, hf_config = staticmethod(hf_config.from_hf_config), staticmethod(hf_config.hf_config)
    whole_sequence_modules = {"attention": 3, "feed_forward": 1}

    def module(self, args: ModelArgs) -> Decoder:
        from torchtitan_ext.models.llama.model import Llama

        return Llama(args)

    def block_parameters(self, args: ModelArgs, layer: int) -> Iterator[ParameterSpec]:
        dim, ffn, q, kv = args.dim, args.ffn_dim, args.n_heads * args.head_dim, args.n_kv_heads * args.head_dim
        std, depth_std = 0.02, 0.02 / math.sqrt(2 * (layer + 1))  # as torchtitan starts

        for name, hf_name in (("attention_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm")):
            yield ParameterSpec(f"{name}.weight", (dim,), "norm", f"{hf_name}.weight", init_mean=1.0)
        for name, hf_name, shape, rope_head_dim, split_dim, init_std in (
            ("attention.wq", "self_attn.q_proj", (q, dim), args.head_dim, 0, std),
            ("attention.wk", "self_attn.k_proj", (kv, dim), args.head_dim, 0, std),
            ("attention.wv", "self_attn.v_proj", (kv, dim), None, 0, std),
            ("attention.wo", "self_attn.o_proj", (dim, q), None, 1, depth_std),
            ("feed_forward.w1", "mlp.gate_proj", (ffn, dim), None, 0, std),
            ("feed_forward.w2", "mlp.down_proj", (dim, ffn), None, 1, depth_std),
            ("feed_forward.w3", "mlp.up_proj", (ffn, dim), None, 0, depth_std),
        ):
            role: Role = "attention" if name.startswith("attention") else "mlp"
            yield ParameterSpec(
                f"{name}.weight", shape, role, f"{hf_name}.weight", rope_head_dim, split_dim, init_std=init_std
            )

    def activations_per_token(self, args: ModelArgs) -> tuple[int, int]:
        return 2 * args.dim + 2 * (args.n_heads + args.n_kv_heads) * args.head_dim, 3 * args.ffn_dim

"""The families that are made of the shared block: their parameters, and their config.json. Imports no torch."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torchtitan_ext.models.args import ModelArgs, Scaling, YarnScaling
from torchtitan_ext.models.family import ModelFamily, norm_weight
from torchtitan_ext.models.hf.settings import FULL, SLIDING, Settings, scaling_settings, yarn_attention_factor
from torchtitan_ext.models.spec import ParameterSpec, Role

if TYPE_CHECKING:
    from torch import nn

_HF_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "ffn_dim": "intermediate_size",
    "vocab_size": "vocab_size",
    "max_seq_len": "max_position_embeddings",
}


class StandardFamily(ModelFamily):
    """A subclass gives its flavors and these facts, and reads and writes the settings that only it has."""

    hf_class: str  # transformers' class of the model
    hf_defaults: Mapping[str, Any] = {}  # what transformers assumes where config.json is silent
    hf_required: Mapping[str, tuple[Any, ...]] = {  # the only values of these settings that the block computes
        "hidden_act": ("silu", "swish"),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "attention_dropout": (0,),
    }
    hub_names: Mapping[str, str] = {}  # a pattern of published models' names, and the flavor that it stands for

    whole_sequence_modules = {"attention": 3, "feed_forward": 1}
    reads_torchtitan_checkpoints = False

    def read_particulars(self, args: ModelArgs, settings: Settings) -> ModelArgs:
        return args

    def write_particulars(self, args: ModelArgs) -> dict[str, Any]:
        return {}

    def block(self, args: ModelArgs, layer: int) -> nn.Module:
        from torchtitan_ext.models.block import Block

        return Block(args, layer)

    def block_parameters(self, args: ModelArgs, layer: int) -> Iterator[ParameterSpec]:
        dim, ffn, q, kv = args.dim, args.ffn_dim, args.n_heads * args.head_dim, args.n_kv_heads * args.head_dim
        std, depth_std = 0.02, 0.02 / math.sqrt(2 * (layer + 1))  # as torchtitan starts

        norms = {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
        if args.branch_norms:
            norms["attention_out_norm"], norms["ffn_norm"] = norms["ffn_norm"], "pre_feedforward_layernorm"
            norms["ffn_out_norm"] = "post_feedforward_layernorm"
        yield from (norm_weight(args, name, hf_name, dim) for name, hf_name in norms.items())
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
            if args.qkv_bias and role == "attention" and split_dim == 0:
                yield ParameterSpec(f"{name}.bias", shape[:1], role, f"{hf_name}.bias", rope_head_dim, split_dim)
        for name in ("q_norm", "k_norm") if args.qk_norm else ():
            weight = norm_weight(args, f"attention.{name}", f"self_attn.{name}", args.head_dim)
            yield replace(weight, rope_head_dim=args.head_dim)

    def activations_per_token(self, args: ModelArgs) -> tuple[int, int]:
        return 2 * args.dim + 2 * (args.n_heads + args.n_kv_heads) * args.head_dim, 3 * args.ffn_dim

    def published(self, hub_id: str) -> ModelArgs | None:
        # Mirrors keep the makers' names. Anything added to one may mean another vocabulary or depth.
        (flavors,) = self.flavors.values()
        for pattern, flavor in self.hub_names.items():
            if name := re.fullmatch(rf"[\w.-]+/{pattern}", hub_id, re.IGNORECASE):
                return {key.lower(): args for key, args in flavors.items()}.get(name.expand(flavor).lower())
        return None

    def rope_scaling(self, args: ModelArgs, factor: float) -> Scaling:
        return YarnScaling(factor, args.max_seq_len, yarn_attention_factor(factor))

    def from_hf_config(self, config: Mapping[str, Any]) -> ModelArgs:
        settings = Settings({"default_theta": 10_000.0, "rms_norm_eps": 1e-6, **self.hf_defaults, **config})
        for key, allowed in self.hf_required.items():
            settings.require(key, *allowed)
        sizes: dict[str, Any] = {
            name: settings.count(key, self.hf_defaults.get(key)) for name, key in _HF_SIZES.items()
        }
        sizes["n_layers"] = len(settings.layers)
        theta, scaling = settings.rope(settings.get("rope_parameters"))
        padding, vocab_size = settings.get("pad_token_id"), sizes["vocab_size"]
        args = ModelArgs(
            **sizes,
            n_kv_heads=settings.count("num_key_value_heads", sizes["n_heads"]),
            head_dim=settings.count("head_dim", sizes["dim"] // sizes["n_heads"]),
            tie_embeddings=bool(settings.get("tie_word_embeddings")),
            norm_eps=settings.number("rms_norm_eps"),
            rope_theta=theta,
            rope_scaling=scaling,
            padding_id=padding % vocab_size if type(padding) is int and abs(padding) < vocab_size else None,
        )
        if args.n_heads % args.n_kv_heads or args.head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        return self.read_particulars(args, settings)

    def hf_config(self, args: ModelArgs) -> dict[str, Any]:
        """config.json, spelled as transformers 4 does: version 5 and the inference servers read that too."""
        return {
            "architectures": [self.hf_class],
            "model_type": self.model_types[0],
            **{key: getattr(args, name) for name, key in _HF_SIZES.items()},
            "num_key_value_heads": args.n_kv_heads,
            "head_dim": args.head_dim,
            "tie_word_embeddings": args.tie_embeddings,
            **{key: allowed[0] for key, allowed in self.hf_required.items()},
            "rms_norm_eps": args.norm_eps,
            "rope_theta": args.rope_theta,
            "rope_scaling": scaling_settings(args.rope_scaling),
            # Where transformers would assume one, it must be told that there is none.
            **({"pad_token_id": args.padding_id} if self.hf_defaults.get("pad_token_id") is not None else {}),
            **self.write_particulars(args),
        }


def window_settings(args: ModelArgs) -> dict[str, Any]:
    windows = [args.window(layer) for layer in range(args.n_layers)]
    return {
        "sliding_window": next(filter(None, args.window_pattern), None),
        "layer_types": [SLIDING if window else FULL for window in windows],
    }


def debug_sizes(args: ModelArgs) -> ModelArgs:
    """A family's `debugmodel`, from any of its flavors."""
    sizes = {"dim": 256, "n_layers": 6, "n_heads": 8, "n_kv_heads": 4, "head_dim": 32, "ffn_dim": 768}
    windows = tuple(window and 64 for window in args.window_pattern)
    return replace(args, **sizes, vocab_size=2048, tie_embeddings=False, window_pattern=windows)  # type: ignore[arg-type]

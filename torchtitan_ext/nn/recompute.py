"""Trading compute for activation memory: whole modules, chosen operators, or tiles of the sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

_WEIGHT_ARGUMENT = {"aten::mm": 1, "aten::_scaled_mm": 1, "aten::addmm": 2}  # of each matmul
_ATTENTION = frozenset(
    {
        "aten::_scaled_dot_product_flash_attention",
        "aten::_scaled_dot_product_flash_attention_for_cpu",
        "aten::_scaled_dot_product_efficient_attention",
        "aten::_scaled_dot_product_cudnn_attention",
        "aten::_scaled_dot_product_fused_attention_overrideable",
        "torchtitan_ext::packed_attention",
        "torchtitan_ext::varlen_attention",
    }
)
_ALWAYS_KEPT = _ATTENTION | {
    "_c10d_functional::reduce_scatter_tensor",
    "aten::max",  # float8's scales: one number that takes a pass over the tensor
}


def is_attention(op: Any, *args: Any) -> bool:
    return op.name() in _ATTENTION


def is_costly(op: Any, *args: Any) -> bool:
    """Attention, and each matmul that is no wider than its input; the wide ones hold most of the memory.

    The rule looks at shapes, not at a matmul's place in the block, so LoRA and float8 do not shift it.
    """
    name = op.name()
    if name in _WEIGHT_ARGUMENT:
        inputs, outputs = args[_WEIGHT_ARGUMENT[name]].shape
        return outputs <= inputs
    if name == "torchtitan_ext::linear_with_adapter":
        return args[1].shape[0] <= args[0].shape[-1]
    if name == "torchtitan_ext::float8_linear_with_adapter":
        return args[2].shape[0] <= args[0].shape[-1]
    return name in _ALWAYS_KEPT


def keep_costly_outputs(context: object, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_costly(op, *args) else CheckpointPolicy.PREFER_RECOMPUTE


def _keep_attention(context: object, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_attention(op) else CheckpointPolicy.PREFER_RECOMPUTE


def _per_op_contexts() -> Any:
    return create_selective_checkpoint_contexts(keep_costly_outputs)


def _attention_contexts() -> Any:
    return create_selective_checkpoint_contexts(_keep_attention)


class Checkpointed(nn.Module):
    """Mixin: keep only the inputs, and run forward again in backward.

    It wraps the call, so it stays outside torch.compile: torch 2.13 miscompiles recomputed attention beside DTensor.
    """

    checkpoint_arguments: dict[str, Any]

    def __call__(self, *inputs: Any) -> Tensor:
        return checkpoint(super().__call__, *inputs, use_reentrant=False, **self.checkpoint_arguments)


class CheckpointedPerOp(nn.Module):
    """Mixin: keep only the costly outputs. It wraps forward, so that torch.compile sees the choice."""

    checkpoint_arguments: dict[str, Any]
    keeps_only_attention = False

    def forward(self, *inputs: Any) -> Tensor:
        contexts = _attention_contexts if self.keeps_only_attention else _per_op_contexts
        return checkpoint(
            super().forward, *inputs, use_reentrant=False, context_fn=contexts, **self.checkpoint_arguments
        )


def in_tiles(per_token: Callable[[Tensor], Tensor], x: Tensor, tile_tokens: int) -> Tensor:
    """Apply a function that treats each token alone to (batch, tokens, dim), holding one tile's temporaries."""
    tiles = x.split(max(1, tile_tokens // len(x)), dim=1)
    if len(tiles) == 1:
        return per_token(x)
    return torch.cat([checkpoint(per_token, tile, use_reentrant=False) for tile in tiles], dim=1)


class Tiled(nn.Module):
    """Mixin for a module that treats each token alone."""

    tile_tokens: int

    def forward(self, x: Tensor) -> Tensor:
        return in_tiles(super().forward, x, self.tile_tokens)


class TiledMLP(nn.Module):
    """Mixin for a block."""

    tile_tokens: int

    def mlp(self, x: Tensor) -> Tensor:
        return in_tiles(super().mlp, x, self.tile_tokens)  # type: ignore[misc]

"""Linear layers that share an input."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.nn.fused_projection import Layer, fused_projection, gradient_sum_of
from torchtitan_ext.nn.lora import LowRank, NF4Linear
from torchtitan_ext.nn.mixin import is_unaltered, mixed

_FUSED_TYPES = (nn.Linear, NF4Linear, mixed(LowRank, nn.Linear), mixed(LowRank, NF4Linear))


def project(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """Each layer's output. The twin does the work of the layers that it knows, and any others are called."""
    if not (uses_twin("projection", x.device) and _can_fuse(x, layers)):
        return [layer(x) for layer in layers]
    adapted: list[Any] = [layer for layer in layers if isinstance(layer, LowRank)]
    drops = any(layer.training and layer.lora_dropout > 0 for layer in adapted)
    if drops and len(layers) > 1:  # each adapter has a mask of its own, so they share no input
        return [project(x, layer)[0] for layer in layers]
    dropped = F.dropout(x, adapted[0].lora_dropout) if drops else None
    return fused_projection(x, [_describe(layer, x.dtype) for layer in layers], _stacked_a(adapted, x.dtype), dropped)


def _can_fuse(x: Tensor, layers: Sequence[Any]) -> bool:
    for layer in layers:
        if not is_unaltered(layer, _FUSED_TYPES):
            return False
        # A tensor subclass, such as a quantised weight, has a matmul of its own.
        if isinstance(layer, nn.Linear) and hasattr(layer.weight, "__tensor_flatten__"):
            return False
    if torch.compiler.is_compiling() and {type(layer) for layer in layers} == {nn.Linear}:
        return False  # inductor tunes and overlaps only the matmuls that it sees
    return not torch.is_autocast_enabled(x.device.type)


def _describe(layer: Any, dtype: torch.dtype) -> Layer:
    if not isinstance(layer, NF4Linear):
        described = Layer(layer.weight, weight_sum=gradient_sum_of(layer.weight))
    elif layer.dequantized is None:
        # The layers share their levels, and torch.compile refuses a function that is given one tensor twice.
        described = Layer(layer.weight_codes.view(torch.uint8), layer.weight_scales, layer.level_pairs.detach())
    else:
        described = Layer(layer.dequantized)
    if layer.bias is not None:
        described = described._replace(bias=layer.bias.to(dtype))
    if not isinstance(layer, LowRank):
        return described
    return described._replace(lora_b=layer.lora_b.to(dtype), lora_b_sum=gradient_sum_of(layer.lora_b))


def _stacked_a(adapted: Sequence[LowRank], dtype: torch.dtype) -> Tensor | None:
    """The adapters' first matrices as one. Their scales go in here, where the fewest numbers are multiplied."""
    if not adapted:
        return None
    if len(adapted) > 1 and len({layer.lora_scale for layer in adapted}) == 1:
        return (torch.cat([layer.lora_a for layer in adapted]) * adapted[0].lora_scale).to(dtype)
    scaled = [layer.lora_a * layer.lora_scale for layer in adapted]
    return (torch.cat(scaled) if len(scaled) > 1 else scaled[0]).to(dtype)

"""x W' + b + x A' B' for several layers with one input x, as one step of autograd. W may be trained, frozen or NF4.

- Each product is added by the matmul that makes it, in forward and in backward, so nothing is summed afterwards.
- An NF4 weight is dequantised for each use, and only its codes are kept for backward.
- A weight that has a `GradientSum` gets its gradient there, and autograd never sees it.

Checkpointing stops a recomputation once the last tensor that backward needs has been saved, but an autograd function
saves only after it has computed. So there are two: `_Gradients` saves and computes nothing, and `_Outputs` computes
and saves nothing. A recomputed block thus stops short of its last matmul, whose result backward would never read.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_ext.kernels.operators import operator
from torchtitan_ext.nn import nf4


class GradientSum(Protocol):
    """Where an engine adds up a weight's gradient. It sets this as the weight's `gradient_sum`."""

    def add_product(self, output_grad: Tensor, x: Tensor) -> None:
        """Add `output_grad.T @ x`."""


def gradient_sum_of(weight: Tensor) -> GradientSum | None:
    if torch.compiler.is_compiling() or not weight.requires_grad:  # a compiled backward can have no side effects
        return None
    return getattr(weight, "gradient_sum", None)


class Layer(NamedTuple):
    weight: Tensor  # with `scales`, its NF4 codes
    scales: Tensor | None = None
    level_pairs: Tensor | None = None
    bias: Tensor | None = None
    lora_b: Tensor | None = None
    weight_sum: GradientSum | None = None
    lora_b_sum: GradientSum | None = None


_TENSORS_PER_LAYER = 5  # the first fields of `Layer`


def fused_projection(
    x: Tensor, layers: Sequence[Layer], lora_a: Tensor | None = None, dropped: Tensor | None = None
) -> Sequence[Tensor]:
    """`lora_a` is the adapters' first matrices, scaled and stacked. Their input is `dropped`, if that is given."""
    low_rank = None if lora_a is None else F.linear((x if dropped is None else dropped).detach(), lora_a.detach())
    tensors: list[Any] = [tensor for layer in layers for tensor in layer[:_TENSORS_PER_LAYER]]
    sums = [(layer.weight_sum, layer.lora_b_sum) for layer in layers]
    stand_ins = _Gradients.apply(sums, x, dropped, lora_a, low_rank, *tensors)
    constants = [None if tensor is None else tensor.detach() for tensor in (x, low_rank, *tensors)]
    return _Outputs.apply(constants, *stand_ins)


def _by_layer(tensors: Sequence[Any], low_rank: Any) -> list[tuple[Any, ...]]:
    """Each layer's tensors, and its adapter's columns of `low_rank`."""
    layers, start = [], 0
    for first in range(0, len(tensors), _TENSORS_PER_LAYER):
        *others, lora_b = tensors[first : first + _TENSORS_PER_LAYER]
        stop = start if lora_b is None else start + lora_b.shape[1]
        layers.append((*others, lora_b, None if lora_b is None else low_rank[..., start:stop]))
        start = stop
    return layers


def _matrix(weight: Tensor, scales: Tensor | None, level_pairs: Tensor | None, like: Tensor, columns: int) -> Tensor:
    return weight if scales is None else nf4.dequantize(weight, scales, columns, level_pairs, like.dtype)


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


# An operator, so that selective checkpointing can keep its result, and torch.compile cannot keep what is inside.
@operator(fake=lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)))
def linear_with_adapter(
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    level_pairs: Tensor | None,
    bias: Tensor | None,
    lora_b: Tensor | None,
    low_rank: Tensor | None,
) -> Tensor:
    out = F.linear(x, _matrix(weight, scales, level_pairs, x, x.shape[-1]), bias)
    if lora_b is not None and low_rank is not None:
        _rows(out).addmm_(_rows(low_rank), lora_b.T)
    return out


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, constants: list[Any], *stand_ins: Tensor) -> tuple[Tensor, ...]:
        x, low_rank, *tensors = constants
        return tuple([linear_with_adapter(x, *layer) for layer in _by_layer(tensors, low_rank)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *grads


class _Gradients(torch.autograd.Function):
    """Its results have the outputs' shapes and no memory."""

    @staticmethod
    def forward(
        ctx: Any, sums: list[Any], x: Tensor, dropped: Any, lora_a: Any, low_rank: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        weights = tensors[::_TENSORS_PER_LAYER]
        reads_x = lora_a is not None and dropped is None
        for weight, (weight_sum, _) in zip(weights, sums, strict=True):
            reads_x = reads_x or weight.requires_grad or weight_sum is not None
        ctx.sums, ctx.x_shape = sums, x.shape
        ctx.save_for_backward(x if reads_x else None, dropped, lora_a, low_rank, *tensors)
        return tuple([x.new_empty_strided((*x.shape[:-1], len(weight)), (0,) * x.ndim) for weight in weights])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, dropped, lora_a, low_rank, *tensors = ctx.saved_tensors
        is_trained = ctx.needs_input_grad[-len(tensors) :]
        x_grad: Any = None
        low_rank_grads, tensor_grads = [], []
        for index, (weight, scales, level_pairs, _, lora_b, own_low_rank) in enumerate(_by_layer(tensors, low_rank)):
            grad, (weight_sum, lora_b_sum) = _rows(grads[index]), ctx.sums[index]
            trains_weight, _, _, trains_bias, trains_b = is_trained[index * _TENSORS_PER_LAYER :][:_TENSORS_PER_LAYER]
            x_grad = _plus_product(x_grad, grad, _matrix(weight, scales, level_pairs, grad, ctx.x_shape[-1]))
            weight_grad = _weight_gradient(grad, x, weight_sum) if trains_weight or weight_sum else None
            lora_b_grad = _weight_gradient(grad, own_low_rank, lora_b_sum) if trains_b else None
            tensor_grads += [weight_grad, None, None, grad.sum(0) if trains_bias else None, lora_b_grad]
            if lora_b is not None:
                low_rank_grads.append(grad @ lora_b)

        dropped_grad = lora_a_grad = None
        if lora_a is not None:
            low_rank_grad = torch.cat(low_rank_grads, dim=1) if len(low_rank_grads) > 1 else low_rank_grads[0]
            lora_a_grad = _weight_gradient(low_rank_grad, x if dropped is None else dropped, None)
            if dropped is None:
                x_grad = _plus_product(x_grad, low_rank_grad, lora_a)
            else:
                dropped_grad = (low_rank_grad @ lora_a).view(ctx.x_shape)
        return None, x_grad.view(ctx.x_shape), dropped_grad, lora_a_grad, None, *tensor_grads


def _plus_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    return a @ b if total is None else total.addmm_(a, b)


def _weight_gradient(output_grad: Tensor, x: Tensor, gradient_sum: GradientSum | None) -> Tensor | None:
    if gradient_sum is None:
        return output_grad.T @ _rows(x)
    gradient_sum.add_product(output_grad, _rows(x))
    return None

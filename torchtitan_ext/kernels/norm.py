"""RMSNorm, alone or in one pass with the additions to the residual stream on either side of it."""

import math
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import contiguous_like, triton_operator

# The weight's gradient is a sum over all rows. Each program adds up this many, and torch adds up the programs, which
# needs no atomics and so gives the same bits in every run.
ROWS_PER_PARTIAL_SUM = 8


@triton_operator()
def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return contiguous_like(x)


@triton_operator()
def _add_rms_norm(x: Tensor, branch: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return contiguous_like(x), contiguous_like(x)


@triton_operator()
def _rms_norm_backward(
    grad: Tensor, residual_grad: Tensor | None, x: Tensor, weight: Tensor, eps: float, trains_weight: bool
) -> tuple[Tensor, Tensor]:
    partial_sums = -(-math.prod(x.shape[:-1]) // ROWS_PER_PARTIAL_SUM) if trains_weight else 0
    return contiguous_like(x), x.new_empty(partial_sums, x.shape[-1], dtype=torch.float32)


def _gradients(ctx: Any, grad: Tensor, residual_grad: Tensor | None) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    trains_weight = ctx.needs_input_grad[0]
    x_grad, partial_sums = _rms_norm_backward(grad, residual_grad, x, weight, ctx.eps, trains_weight)
    return x_grad, partial_sums.sum(0) if trains_weight else None


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, eps: float) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, weight)
        return _rms_norm(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x_grad, weight_grad = _gradients(ctx, grad, None)
        return weight_grad, x_grad, None


class AddRMSNorm(torch.autograd.Function):
    """The stream plus `branch`, and its norm. Even with no branch, backward saves adding the two results' gradients."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, branch: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
        ctx.eps, ctx.has_branch = eps, branch is not None
        if branch is None:
            ctx.save_for_backward(x, weight)
            return x.view_as(x), _rms_norm(x, weight, eps)
        total, normed = _add_rms_norm(x, branch, weight, eps)
        ctx.save_for_backward(total, weight)
        return total, normed

    @staticmethod
    def backward(ctx: Any, residual_grad: Tensor, grad: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        x_grad, weight_grad = _gradients(ctx, grad, residual_grad)
        return weight_grad, x_grad, x_grad if ctx.has_branch else None, None

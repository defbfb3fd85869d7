"""A short causal convolution and SiLU in one pass, within packed examples. It keeps only its inputs for backward."""

from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import contiguous_like, triton_operator

ROWS_PER_PARTIAL_SUM = 32  # of the weight's gradient, which is summed with no atomics, as the norm's is


@triton_operator()
def _short_conv(x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
    return contiguous_like(x)


@triton_operator()
def _short_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, positions: Tensor | None, trains_weight: bool
) -> tuple[Tensor, Tensor]:
    partial_sums = -(-x.shape[0] * x.shape[1] // ROWS_PER_PARTIAL_SUM) if trains_weight else 0
    return contiguous_like(x), x.new_empty(partial_sums, *weight.shape[::-1], dtype=torch.float32)


class ShortConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, positions)
        return _short_conv(x, weight, positions)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight, positions), trains_weight = ctx.saved_tensors, ctx.needs_input_grad[1]
        x_grad, partial_sums = _short_conv_backward(grad, x, weight, positions, trains_weight)
        return x_grad, partial_sums.sum(0).T.contiguous() if trains_weight else None, None

"""Rotary position embedding in one pass, with no fp32 copy."""

from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import contiguous_like, triton_operator


@triton_operator()
def _rotate(x: Tensor, rope: Tensor, backwards: bool) -> Tensor:
    return contiguous_like(x)


class Rotate(torch.autograd.Function):
    """`x` is (batch, tokens, heads, head_dim), and `rope` ([batch,] tokens, head_dim / 2, 2)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rope: Tensor) -> Tensor:
        ctx.save_for_backward(rope)
        return _rotate(x, rope, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (rope,) = ctx.saved_tensors
        return _rotate(grad, rope, True), None  # a rotation's transpose turns the other way

"""SwiGLU or GeGLU in one pass, which keeps only its inputs for backward."""

from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import contiguous_like, triton_operator


@triton_operator()
def _swiglu(gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
    return contiguous_like(gate)


@triton_operator()
def _swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool) -> tuple[Tensor, Tensor]:
    return contiguous_like(gate), contiguous_like(up)


class SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, is_gelu: bool) -> Tensor:
        ctx.is_gelu = is_gelu
        ctx.save_for_backward(gate, up)
        return _swiglu(gate, up, is_gelu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        return *_swiglu_backward(grad, gate, up, ctx.is_gelu), None

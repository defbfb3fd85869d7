"""What lies around the experts' matmuls: from tokens to sorted rows, the activation, and from the rows back.

`places` is (tokens, top k): the row that each choice of each token has. Every row has one writer, and every token
adds its rows in the order of its choices, so no result depends on timing.
"""

from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.kernels.gating import Gating
from torchtitan_ext.kernels.operators import contiguous_like, triton_operator


@triton_operator()
def _copy_to_rows(x: Tensor, places: Tensor) -> Tensor:
    return x.new_empty(places.numel(), x.shape[1])


@triton_operator()
def _sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    return rows.new_empty(places.shape[0], rows.shape[1])


@triton_operator()
def _sum_rows_backward(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return contiguous_like(rows), contiguous_like(weights)


@triton_operator()
def _gate_rows(both: Tensor, is_interleaved: bool, is_gelu: bool, slope: float, limit: float, shift: float) -> Tensor:
    return both.new_empty(both.shape[0], both.shape[1] // 2)


@triton_operator()
def _gate_rows_backward(
    grad: Tensor, both: Tensor, is_interleaved: bool, is_gelu: bool, slope: float, limit: float, shift: float
) -> Tensor:
    return contiguous_like(both)


class CopyToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _copy_to_rows(x, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _sum_rows(grad, ctx.saved_tensors[0], None), None


class SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, places, weights)
        return _sum_rows(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        rows_grad, weights_grad = _sum_rows_backward(grad, *ctx.saved_tensors)
        return rows_grad, None, weights_grad


class GateRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, gating: Gating) -> Tensor:
        ctx.gating = gating
        ctx.save_for_backward(both)
        return _gate_rows(both, *gating)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gate_rows_backward(grad, ctx.saved_tensors[0], *ctx.gating), None

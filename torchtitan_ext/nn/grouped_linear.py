"""Rows that are sorted by expert, each multiplied by its own expert's matrix."""

from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import operator


def grouped_linear(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """(rows, in) by (experts, in, out). `counts`, on the host, has each expert's rows. Any further rows give zeros."""
    return _GroupedLinear.apply(x, weights, counts)


def _groups(counts: Tensor) -> Iterator[tuple[int, slice]]:
    spans = enumerate(pairwise(accumulate(counts.tolist(), initial=0)))
    return ((expert, slice(start, stop)) for expert, (start, stop) in spans if stop > start)


@operator(fake=lambda x, weights, _: x.new_empty(len(x), weights.shape[2]))
def _grouped_product(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    out = x.new_zeros(len(x), weights.shape[2])
    for expert, rows in _groups(counts):
        torch.mm(x[rows], weights[expert], out=out[rows])
    return out


@operator(fake=lambda x, grad, counts: x.new_empty(len(counts), x.shape[1], grad.shape[1]))
def _grouped_weight_gradient(x: Tensor, grad: Tensor, counts: Tensor) -> Tensor:
    out = x.new_zeros(len(counts), x.shape[1], grad.shape[1])
    for expert, rows in _groups(counts):
        torch.mm(x[rows].t(), grad[rows], out=out[expert])
    return out


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights, counts)
        return _grouped_product(x, weights, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weights, counts = ctx.saved_tensors
        weights_grad = None
        if x is not None and weights.is_contiguous():
            weights_grad = _grouped_weight_gradient(x, grad, counts)
        elif x is not None:  # in the layout that they are stored in, or the engine would copy all of it once more
            weights_grad = _grouped_weight_gradient(grad, x, counts).mT
        return _grouped_product(grad, weights.mT, counts), weights_grad, None

"""Logits for a vocabulary of an odd size, such as new tokens leave.

cuBLAS and the loss's kernels load 16 bytes at a time only if every row begins and ends at a multiple of that. So the
logits get a few more columns, of the lowest value that there is, whose probability and gradient are exactly zero. The
weight is neither padded nor copied: its last few rows get a small matmul of their own.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_ext.kernels.matmul import ALIGNMENT, aligned_spans
from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.nn.fused_projection import GradientSum, gradient_sum_of
from torchtitan_ext.nn.mixin import is_unaltered, mixed
from torchtitan_ext.nn.projection import project
from torchtitan_ext.nn.token_rows import OutputRows

_PADDED_MULTIPLE = 64  # whole lines of the cache
_PLAIN_HEADS = (nn.Linear, mixed(OutputRows, nn.Linear))


def padded_logits(x: Tensor, head: Any) -> Tensor:
    """The logits of (tokens, dim) inputs, with padding at the end of each row if that helps."""
    is_plain = is_unaltered(head, _PLAIN_HEADS) and not hasattr(head.weight, "__tensor_flatten__")
    if not (is_plain and head.bias is None and needs_padding(head.weight)):
        return project(x, head)[0]
    logits = padded_linear(x, head.weight, gradient_sum_of(head.weight) if x.requires_grad else None)
    return head.with_trained_rows(logits, x) if isinstance(head, OutputRows) else logits


def needs_padding(weight: Tensor) -> bool:
    return len(weight) % ALIGNMENT > 0 and uses_twin("projection", weight.device)


def padded_linear(x: Tensor, weight: Tensor, weight_sum: GradientSum | None) -> Tensor:
    return _PaddedLinear.apply(x, weight if weight_sum is None else weight.detach(), weight_sum)


class _PaddedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, weight_sum: GradientSum | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.weight_sum, vocab_size = weight_sum, len(weight)
        logits = x.new_empty(len(x), vocab_size + -vocab_size % _PADDED_MULTIPLE)
        for ids in aligned_spans(vocab_size):
            torch.mm(x, weight[ids].t(), out=logits[:, ids])
        logits[:, vocab_size:] = torch.finfo(x.dtype).min
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        first, *others = spans = aligned_spans(len(weight))
        x_grad, weight_grad = grad[:, first].mm(weight[first]), None
        for ids in others:
            x_grad.addmm_(grad[:, ids], weight[ids])
        if ctx.weight_sum is not None:
            ctx.weight_sum.add_product(grad[:, : len(weight)], x)
        elif ctx.needs_input_grad[1]:
            weight_grad = torch.empty_like(weight)
            for ids in spans:
                torch.mm(grad[:, ids].t(), x, out=weight_grad[ids])
        return x_grad, weight_grad, None

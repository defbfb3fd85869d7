"""Causal attention, over whole sequences or within packed examples. Neither builds a mask."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtitan_ext.kernels.attention import VarlenAttention, flash_attention_takes
from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.machine.device import has_bf16_units


class CausalAttention(nn.Module):
    """Where a block mixes its tokens. For generation it is given a cache."""

    cache: "KVCache | None" = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None = None) -> Tensor:
        if self.cache is None:
            return causal_attention(q, k, v, positions)
        is_prompt = self.cache.length == 0
        k, v = self.cache.extend(k, v)
        return causal_attention(q, k, v) if is_prompt else _attend_to_all(q, k, v)


class KVCache:
    """The keys and values so far. It takes the whole prompt first, and after that one token at a time."""

    def __init__(self, max_tokens: int) -> None:
        self.length, self._max_tokens = 0, max_tokens
        self._stored: Tensor | None = None  # (keys or values, batch, tokens, heads, head_dim)

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if self._stored is None:
            self._stored = k.new_empty(2, len(k), self._max_tokens, *k.shape[2:])
        start, self.length = self.length, self.length + k.shape[1]
        self._stored[:, :, start : self.length] = torch.stack([k, v])
        return self._stored[0, :, : self.length], self._stored[1, :, : self.length]


def _attend_to_all(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One token needs no mask, so the heads that share keys can stand in for a sequence of queries."""
    grouped = q.reshape(len(q), k.shape[2], -1, q.shape[-1])
    return F.scaled_dot_product_attention(grouped, k.transpose(1, 2), v.transpose(1, 2)).reshape(q.shape)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None = None) -> Tensor:
    """All are (batch, tokens, heads, head_dim). `positions`, on the host, restart from 0 at each example."""
    if positions is None:
        return _attend(q, k, v)
    if uses_twin("packed_attention", q.device) and flash_attention_takes(q.dtype, q.shape[-1]):
        return VarlenAttention.apply(q, k, v, positions)
    return packed_attention(q, k, v, positions)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype == torch.bfloat16 and not has_bf16_units(q.device):  # torch would make a tokens x tokens matrix
        return _attend(q.float(), k.float(), v.float()).to(q.dtype)
    group = q.shape[2] // k.shape[2]
    if group > 1 and q.dtype == torch.float32:
        # CUDA has no fused fp32 kernel for grouped queries, and would fall back to a tokens x tokens matrix.
        k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.shape != k.shape).transpose(1, 2)


def _examples(positions: Tensor) -> Iterator[tuple[slice, slice]]:
    for row, row_positions in enumerate(positions):
        later_starts = (row_positions[1:] == 0).nonzero().flatten() + 1
        for start, stop in pairwise([0, *later_starts.tolist(), len(row_positions)]):
            yield slice(row, row + 1), slice(start, stop)


# Not cuDNN's, which builds a new plan for each length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.OVERRIDEABLE, SDPBackend.MATH]


# The reference: one call for each example, and the same again in backward.
# An operator of its own hides the examples' lengths from torch.compile, which would recompile for each batch.
@torch.library.custom_op("torchtitan_ext::packed_attention", mutates_args=())
def packed_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    out = torch.empty_like(q)
    with sdpa_kernel(_BACKENDS):
        for example in _examples(positions):
            out[example] = _attend(q[example], k[example], v[example])
    return out


@torch.library.custom_op("torchtitan_ext::packed_attention_backward", mutates_args=())
def _packed_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = (torch.empty_like(x) for x in (q, k, v))
    with sdpa_kernel(_BACKENDS):
        for example in _examples(positions):
            pull_back = torch.func.vjp(_attend, q[example], k[example], v[example])[1]
            grad_q[example], grad_k[example], grad_v[example] = pull_back(grad[example])
    return grad_q, grad_k, grad_v


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


packed_attention.register_fake(lambda q, k, v, positions: torch.empty_like(q))
_packed_attention_backward.register_fake(lambda grad, q, k, v, positions: tuple(map(torch.empty_like, (q, k, v))))
packed_attention.register_autograd(
    lambda ctx, grad: (*_packed_attention_backward(grad, *ctx.saved_tensors), None), setup_context=_save_inputs
)

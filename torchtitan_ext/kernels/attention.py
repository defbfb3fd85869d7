"""Causal attention within packed examples or a window, as one call of torch's variable-length flash attention.

The operators take the positions on the host and find the examples inside, where torch.compile cannot see that their
number and lengths change with each batch. `torch.nn.attention.varlen` takes both as arguments, and would recompile.
"""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import operator
from torchtitan_ext.machine.device import upload

aten = torch.ops.aten


def flash_attention_takes(dtype: torch.dtype, head_dim: int) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and head_dim % 8 == 0 and head_dim <= 256


def _boundaries(q: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor, int, int]:
    """As flash attention takes them, for queries and then keys: where each example starts, and the longest one."""
    is_start = np.zeros(q.shape[:2], dtype=bool) if positions is None else positions.numpy() == 0
    is_start[:, 0] = True
    starts, longest = _uploaded((*np.flatnonzero(is_start).tolist(), is_start.size), q.device)
    return starts, starts, longest, longest


@functools.lru_cache(maxsize=256)  # every block asks again, for each of the micro-batches that go together
def _uploaded(starts: tuple[int, ...], device: torch.device) -> tuple[Tensor, int]:
    return upload(torch.tensor(starts, dtype=torch.int32), device), int(np.diff(starts).max())


def _options(window: int | None, scale: float | None) -> dict[str, Any]:
    """Flash attention counts a window without the query's own token. One that reaches none ahead is causal."""
    reach = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return {"dropout_p": 0.0, "is_causal": window is None, "scale": scale, **reach}


def _fake_attention(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[2], q.shape[0] * q.shape[1], dtype=torch.float32)


@operator(_fake_attention)
def _varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, window: int | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of each query's scores, which spares backward the forward pass."""
    flat = (x.flatten(0, 1).contiguous() for x in (q, k, v))
    out, logsumexp, *_ = aten._flash_attention_forward(
        *flat, *_boundaries(q, positions), return_debug_mask=False, **_options(window, scale)
    )
    return out.view(q.shape), logsumexp


@operator(fake=lambda grad, q, k, v, *_: (q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)))
def _varlen_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logsumexp: Tensor,
    positions: Tensor | None, window: int | None, scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    flat = (x.flatten(0, 1).contiguous() for x in (grad, q, k, v, out))
    unread = q.new_empty(2, dtype=torch.uint64)  # dropout's random state
    q_grad, k_grad, v_grad = aten._flash_attention_backward(
        *flat, logsumexp, *_boundaries(q, positions), rng_state=unread, unused=unread, **_options(window, scale)
    )
    return q_grad.view(q.shape), k_grad.view(k.shape), v_grad.view(v.shape)


class VarlenAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, positions: Tensor | None, window: int | None, scale: float | None
    ) -> Tensor:
        out, logsumexp = _varlen_attention(q, k, v, positions, window, scale)
        ctx.window, ctx.scale = window, scale
        ctx.save_for_backward(q, k, v, out, logsumexp, positions)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, logsumexp, positions = ctx.saved_tensors
        gradients = _varlen_attention_backward(grad, q, k, v, out, logsumexp, positions, ctx.window, ctx.scale)
        return *gradients, None, None, None

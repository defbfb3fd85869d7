"""The gated delta rule: a linear attention whose state, a matrix for each head, maps keys to values.

With q and k scaled to unit length, each token does this, and each example starts from a state of zeros:

    state *= exp(log_decay)
    state += outer(k, beta * (v - k @ state))
    out = q @ state / sqrt(key width)
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_ext.kernels.delta_rule import ChunkedDeltaRule, fla_takes
from torchtitan_ext.kernels.delta_workspace import CHUNK_TOKENS
from torchtitan_ext.kernels.operators import apply, contiguous_like
from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.nn.attention import example_spans

PIECE_TOKENS = 16 * CHUNK_TOKENS  # the reference holds the fp32 temporaries of so many at a time
_EPS = 1e-6  # under the root of a length


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, positions: Tensor | None = None
) -> Tensor:
    """q, k and v are (batch, tokens, heads, width), and the two gates (batch, tokens, value heads).

    Neighbouring value heads may share a key head. `positions`, on the host, restart from 0 at each example.
    """
    if uses_twin("gated_delta_rule", q.device) and fla_takes(q.dtype, q.shape[-1]):
        return apply(ChunkedDeltaRule, q, k, v, log_decay.float(), beta, positions)
    return plain_delta_rule(q, k, v, log_decay, beta, positions)


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    """The state after some tokens of one example, and their results."""
    tokens, dtype, group = q.shape[1], v.dtype, v.shape[2] // k.shape[2]
    size = min(tokens, CHUNK_TOKENS)

    def in_chunks(x: Tensor) -> Tensor:
        """(chunks, batch, heads, tokens, width). A token of zeros leaves the state as it is."""
        return F.pad(x.float(), (0, 0, 0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)

    q, k = (_unit(in_chunks(x)).repeat_interleave(group, dim=2) for x in (q, k))
    v, log_decay, beta = in_chunks(v), in_chunks(log_decay.unsqueeze(-1)), in_chunks(beta.unsqueeze(-1))
    # between[i, j] is what is left at token i of what token j wrote. A difference of running sums would lose digits.
    between = log_decay.expand(-1, -1, -1, -1, size).tril(-1).cumsum(-2).exp().tril()
    since_start = log_decay.cumsum(-2).exp()
    # What a token writes depends on what the earlier ones of its chunk wrote: a triangular system, whose solution is
    # linear in the state that the chunk starts from.
    system = beta * between * (k @ k.mT)
    from_values, from_state = (
        torch.linalg.solve_triangular(system, beta * x, upper=False, unitriangular=True) for x in (v, since_start * k)
    )
    by_chunk = from_values, from_state, since_start * q, between * (q @ k.mT), between[..., -1:, :] * k.mT
    outs = []
    for values, keys, queries, scores, keys_at_end, left in zip(*by_chunk, since_start[..., -1:, :], strict=True):
        written = values - keys @ state
        outs.append(queries @ state + scores @ written)
        state = left * state + keys_at_end @ written
    return state, (torch.cat(outs, dim=2)[:, :, :tokens] * q.shape[-1] ** -0.5).transpose(1, 2).to(dtype)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _EPS).rsqrt()


def _examples(k: Tensor, v: Tensor, positions: Tensor | None) -> Iterator[tuple[Tensor, list[tuple[slice, slice]]]]:
    """Each example's first state, and its pieces."""
    for rows, start, stop in [(slice(None), 0, k.shape[1])] if positions is None else example_spans(positions):
        state = k.new_zeros(len(k[rows]), v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)
        yield state, [(rows, slice(at, min(at + PIECE_TOKENS, stop))) for at in range(start, stop, PIECE_TOKENS)]


def plain_forward(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, positions: Tensor | None) -> Tensor:
    out = contiguous_like(v)
    for state, pieces in _examples(k, v, positions):
        for piece in pieces:
            state, out[piece] = _advance(state, *(x[piece] for x in (q, k, v, log_decay, beta)))
    return out


def plain_backward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, grad: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Finds the state at the start of each piece, and then runs the pieces again from the last to the first."""
    inputs = q, k, v, log_decay, beta
    gradients: Any = tuple(map(contiguous_like, inputs))
    for zeros, pieces in _examples(k, v, positions):
        states, state_grad = [zeros], zeros
        for piece in pieces[:-1]:
            states.append(_advance(states[-1], *(x[piece] for x in inputs))[0])
        for piece in reversed(pieces):
            pull_back = torch.func.vjp(_advance, states.pop(), *(x[piece] for x in inputs))[1]
            state_grad, *parts = pull_back((state_grad, grad[piece]), retain_graph=False)
            for gradient, part in zip(gradients, parts, strict=True):
                gradient[piece] = part
    return gradients


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *inputs, positions = ctx.saved_tensors
    return *plain_delta_rule_backward(*inputs, grad, positions), None


# The reference is an operator too, so that it keeps only its inputs, and is one step to selective checkpointing.
plain_delta_rule = torch.library.custom_op("torchtitan_ext::plain_delta_rule", plain_forward, mutates_args=())
plain_delta_rule_backward = torch.library.custom_op(
    "torchtitan_ext::plain_delta_rule_backward", plain_backward, mutates_args=()
)
plain_delta_rule.register_fake(lambda q, k, v, *_: contiguous_like(v))
plain_delta_rule_backward.register_fake(lambda *arguments: tuple(map(contiguous_like, arguments[:5])))
plain_delta_rule.register_autograd(_gradients, setup_context=_save_inputs)

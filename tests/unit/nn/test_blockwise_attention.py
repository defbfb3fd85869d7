"""Attention with sinks and a soft cap, against the formula on a whole matrix of scores."""

import pytest
import torch

from torchtitan_ext.nn import blockwise_attention as module


def by_the_formula(q, k, v, sinks, positions, window, soft_cap):
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for each in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.4
    scores = scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)
    back = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    is_seen = (back >= 0) & (back < (window or q.shape[1])) & (back <= positions[:, None, :, None])
    weights = scores.exp() * is_seen
    weights = weights / (weights.sum(-1, keepdim=True) + sinks.exp().view(-1, 1, 1))
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("window", "soft_cap"), [(None, None), (5, 2.0)])
def test_it_is_the_formula_in_pieces_of_a_few_queries(is_packed, window, soft_cap, monkeypatch):
    monkeypatch.setattr(module, "SCORES_PER_PIECE", 4 * 3 * 19)
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 19, 4, 6), (2, 19, 2, 6), (2, 19, 2, 5), (4,)
    q, k, v, sinks = inputs = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    positions = torch.arange(19) % torch.tensor([[7], [13]]) if is_packed else torch.arange(19).expand(2, -1)
    ours = module.blockwise_attention(
        q, k, v, positions if is_packed else None, window, 0.4, sinks=sinks, soft_cap=soft_cap
    )
    expected, grad = by_the_formula(*inputs, positions, window, soft_cap), torch.randn(ours.shape, generator=generator)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, grad), torch.autograd.grad(expected, inputs, grad))

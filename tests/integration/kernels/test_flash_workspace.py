"""Many short examples take several calls of flash attention's backward, to bound its workspace."""

import random
from itertools import accumulate, pairwise
from unittest.mock import patch

import pytest
import torch

from tests.support.ranks import on_ranks
from tests.support.training import relative_error
from torchtitan_ext.kernels import attention
from torchtitan_ext.kernels.flash_workspace import FlashBackward
from torchtitan_ext.machine.device import select_device
from torchtitan_ext.nn.attention import packed_attention


@pytest.mark.parametrize(("longest", "most_calls"), [(20, 40), (200, 6), (2000, 2), (50_000, 1)])
def test_the_calls_cover_each_example_once_and_are_few(longest, most_calls):
    draw, tokens = random.Random(longest), 16384
    ends = accumulate(draw.randint(1, longest) for _ in range(tokens))
    starts = (0, *(end for end in ends if end < tokens), tokens)
    groups = list(FlashBackward(heads=32, kv_heads=8, head_dim=128).groups(starts, sequences=1))
    assert [example for group in groups for example in pairwise(group)] == list(pairwise(starts))
    assert (longest < 1000) < len(groups) <= most_calls


def _errors_and_calls():
    device, generator = select_device("auto", 0), torch.Generator().manual_seed(0)
    positions = torch.cat([torch.arange(length) for length in (3, 20, 1, 24, 7, 9, 30, 2)]).view(2, 48)
    q, k, v, grad = (torch.randn(2, 48, heads, 16, generator=generator).bfloat16() for heads in (4, 2, 2, 4))

    def gradients(attend, to):
        inputs = [each.to(to).requires_grad_() for each in (q, k, v)]
        return torch.autograd.grad(attend(*inputs, positions, None, None), inputs, grad.to(to))

    with patch.object(attention, "_joined", wraps=attention._joined) as joined:
        ours = gradients(attention.VarlenAttention.apply, device)
    exact = gradients(packed_attention, torch.float32)
    return [relative_error(a.cpu(), b) for a, b in zip(ours, exact, strict=True)], len(joined.call_args.args[0])


def test_several_calls_give_the_gradients_of_one(accelerator):
    ((errors, calls),) = on_ranks(1, _errors_and_calls, device=accelerator())
    assert calls > 1 and max(errors) < 2**-7

"""The kernel that stands in for torch's bf16 matmul on CPUs without AVX-512."""

from unittest.mock import patch

import pytest
import torch

from tests.support.ranks import on_ranks
from torchtitan_ext.nn import cpu_matmul


def assert_rounded_once(product, a, b):
    assert product.dtype == torch.bfloat16
    torch.testing.assert_close(product.double(), a.double() @ b.double(), rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("rows, inner, columns", [(3, 5, 7), (769, 1600, 770), (4, 0, 2), (0, 4, 2)])
def test_the_product_is_the_exact_one_rounded_once(rows, inner, columns):
    torch.manual_seed(0)
    a, b = torch.randn(rows, inner).bfloat16(), torch.randn(columns, inner).bfloat16().T
    assert_rounded_once(cpu_matmul.mm_through_fp32(a, b), a, b)


def _calls_with_the_kernel_in_place():
    with patch.object(torch.backends.cpu, "get_cpu_capability", return_value="AVX2"):
        cpu_matmul.speed_up_bf16_matmuls()
    torch.manual_seed(0)
    x, weight, gradient = (torch.randn(8, 8, dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    with patch.object(cpu_matmul, "mm_through_fp32", wraps=cpu_matmul.mm_through_fp32) as kernel:
        torch.nn.functional.linear(x, weight).backward(gradient)
        assert torch.equal(torch.ones(2, 3) @ torch.ones(3, 2), torch.full((2, 2), 3.0))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x @ weight[:4]
        total = gradient.detach().clone().addmm_(x.detach(), weight.detach())
        assert torch.ones(2, 2).bfloat16().addmm_(*torch.ones(2, 2, 2).bfloat16(), beta=3).tolist() == [[5, 5]] * 2
    assert_rounded_once(total, torch.cat([x, gradient], dim=1), torch.cat([weight, torch.eye(8)]))
    assert_rounded_once(x.grad, gradient, weight)
    assert_rounded_once(weight.grad, gradient.T, x)
    return kernel.call_count


def test_it_takes_forward_and_backward_in_bf16_and_leaves_the_rest_to_torch():
    assert on_ranks(1, _calls_with_the_kernel_in_place) == [4]

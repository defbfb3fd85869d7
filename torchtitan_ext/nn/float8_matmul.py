"""The two matmuls of a frozen weight in FP8, on float8 tensor cores. The weight must have one scale for each row.

The other factor is rounded to E4M3 with a scale for each token. To emulate is to round alike and multiply in fp32.
They are operators, so that selective checkpointing can keep a result, and torch.compile sees no float8.
"""

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import operator
from torchtitan_ext.nn.fp8 import E4M3, to_float8


def _fake_input(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(len(x), 1, dtype=torch.float32)


@operator(_fake_input)
def float8_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of (tokens, width), which all the layers that read it share."""
    values, scales = to_float8(x.contiguous())
    return values.view(torch.uint8), scales


@operator(fake=lambda x, x_scales, codes, *rest: x.new_empty(len(x), len(codes), dtype=rest[-2]))
def float8_linear_with_adapter(
    x: Tensor,
    x_scales: Tensor,
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    lora_b: Tensor | None,
    low_rank: Tensor | None,
    dtype: torch.dtype,
    emulates: bool,
) -> Tensor:
    weight, row_scales = codes.view(E4M3)[:, : x.shape[1]], scales[:, :1].contiguous()
    out = _product(x.view(E4M3), x_scales, weight, row_scales, dtype, emulates)
    if bias is not None:
        out.add_(bias)
    return out if lora_b is None or low_rank is None else out.addmm_(low_rank, lora_b.t())


@operator(fake=lambda grad, codes, scales, columns, _: grad.new_empty(len(grad), columns))
def float8_input_gradient(grad: Tensor, codes: Tensor, scales: Tensor, columns: int, emulates: bool) -> Tensor:
    """The sum now runs over the weight's rows, so their scales go into the gradient before it is rounded."""
    scaled = torch.mul(grad, scales[:, 0], out=grad.new_empty(grad.shape))
    values, token_scales = to_float8(scaled)
    del scaled
    transposed = codes[:, :columns].t().contiguous().view(E4M3)  # tensor cores read both factors along the sum
    return _product(values, token_scales, transposed, scales.new_ones(columns, 1), grad.dtype, emulates)


def _product(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, dtype: torch.dtype, emulates: bool) -> Tensor:
    """a b', where each row of both has a scale."""
    if emulates:
        return a.float().mm(b.float().t()).mul_(a_scales).mul_(b_scales.t()).to(dtype)
    # CUDA's kernel for scales by row is slow without fast accumulation, and writes only bf16.
    product = torch._scaled_mm(a, b.t(), a_scales, b_scales.view(1, -1), out_dtype=torch.bfloat16, use_fast_accum=True)
    return product.to(dtype)

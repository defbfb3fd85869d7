"""A matmul that adds its result to an fp32 sum, without rounding it to its inputs' dtype on the way."""

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import operator


@operator(fake=lambda total, a, b, overwrite: None, mutates=["total"])
def add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    """`total += a @ b`, for matrices or batches of them. With `overwrite`, what `total` held is not read."""
    multiply_add, beta = torch.addmm if total.ndim == 2 else torch.baddbmm, 0 if overwrite else 1
    if a.dtype == total.dtype:
        multiply_add(total, a, b, beta=beta, out=total)
    else:
        multiply_add(total, a, b, total.dtype, beta=beta, out=total)

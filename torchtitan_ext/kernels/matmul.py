"""A matmul that adds its result to an fp32 sum, without rounding it to its inputs' dtype on the way."""

from itertools import pairwise

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import operator

ALIGNMENT = 8  # in bf16 values, the 16 bytes that cuBLAS's fast kernels load at a time


def aligned_spans(size: int, offset: int = 0) -> list[slice]:
    """Cuts a row that begins at `offset` into an aligned part, and the few values before and after that."""
    start = min(size, -offset % ALIGNMENT)
    cuts = sorted({0, start, size - (size - start) % ALIGNMENT, size})
    return [slice(*span) for span in pairwise(cuts)]


@operator(fake=lambda total, a, b, overwrite: None, mutates=["total"])
def add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    """`total += a @ b`, for matrices or batches of them. With `overwrite`, what `total` held is not read."""
    is_ragged = a.shape[-2] % ALIGNMENT or a.storage_offset() % ALIGNMENT
    if not is_ragged or a.stride(-1) % ALIGNMENT:
        _add_product(total, a, b, overwrite)
        return
    # Some columns of a padded matrix, transposed: all but the outermost can have the fast kernels.
    for own_total, own_a, own_b in zip(total, a, b, strict=True) if a.ndim == 3 else [(total, a, b)]:
        for rows in aligned_spans(len(own_a), int(own_a.storage_offset())):
            _add_product(own_total[rows], own_a[rows], own_b, overwrite)


def _add_product(total: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    multiply_add, beta = torch.addmm if total.ndim == 2 else torch.baddbmm, 0 if overwrite else 1
    if a.dtype == total.dtype:
        multiply_add(total, a, b, beta=beta, out=total)
    else:
        multiply_add(total, a, b, total.dtype, beta=beta, out=total)

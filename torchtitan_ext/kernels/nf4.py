"""NF4 codes to a weight in the compute dtype, in one pass."""

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import triton_operator

BLOCK_SIZE = 64  # weights of a row that share a scale


@triton_operator()
def dequantize_nf4(codes: Tensor, scales: Tensor, level_pairs: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape[0], columns, dtype=dtype)

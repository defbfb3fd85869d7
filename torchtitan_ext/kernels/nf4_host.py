"""NF4 quantisation on the host, in one pass over the weight. It gives the very bits of `nn.nf4.quantize_with_torch`."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import float32, int32, literal_unroll, uint8
from torch import Tensor

from torchtitan_ext.kernels.host import as_arrays, from_bits, host_kernel, to_bits, widen
from torchtitan_ext.kernels.nf4 import BLOCK_SIZE

_SMALLEST_SCALE = np.finfo(np.float32).tiny


def quantize_on_host(weight: Tensor, midpoints: tuple[np.float32, ...]) -> tuple[Tensor, Tensor]:
    """It releases the GIL, so threads can share a large weight."""
    weight = weight.detach() if weight.dtype == torch.bfloat16 else weight.detach().float()
    if padding := -weight.shape[1] % BLOCK_SIZE:
        weight = F.pad(weight, (0, padding))
    rows, columns = weight.shape
    codes = torch.empty(rows, columns // 2, dtype=torch.uint8)
    scales = torch.empty(rows, columns // BLOCK_SIZE, dtype=torch.float32)
    by_block = weight.contiguous().view(-1, BLOCK_SIZE), codes.view(-1, BLOCK_SIZE // 2), scales.view(-1)
    _quantize(*as_arrays(*by_block), midpoints)
    return codes, scales


@host_kernel
def _quantize(blocks: Any, codes: Any, scales: Any, midpoints: tuple[Any, ...]) -> None:
    # The inner loops have a fixed length and no branches, so that they are vectorised.
    unpacked = np.empty(BLOCK_SIZE, np.int32)
    for block in range(len(blocks)):
        values, packed, largest = blocks[block], codes[block], int32(0)
        for i in range(BLOCK_SIZE):  # magnitudes compare as their bits do, and NaN then wins as it does in torch
            largest = max(largest, int32(to_bits(widen(values[i])) & 0x7FFFFFFF))
        scales[block] = scale = from_bits(largest)
        divisor = float32(_SMALLEST_SCALE) if scale < _SMALLEST_SCALE else scale
        for i in range(BLOCK_SIZE):
            normalized, code = widen(values[i]) / divisor, int32(len(midpoints))
            for midpoint in literal_unroll(midpoints):
                code = int32(code - int32(normalized <= midpoint))
            unpacked[i] = code
        for i in range(BLOCK_SIZE // 2):
            packed[i] = uint8(unpacked[2 * i] << 4 | unpacked[2 * i + 1])

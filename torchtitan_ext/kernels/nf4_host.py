"""NF4 quantisation on the host, in one pass over the weight. It gives the very bits of `nn.nf4.quantize_with_torch`."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numba import float32, int32, uint8
from torch import Tensor

from torchtitan_ext.kernels.host import as_arrays, from_bits, host_kernel, to_bits, widen

_SMALLEST_SCALE = np.finfo(np.float32).tiny


def quantize_on_host(weight: Tensor, midpoints: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """It releases the GIL, so threads can share a large weight."""
    weight = weight.detach() if weight.dtype == torch.bfloat16 else weight.detach().float()
    if padding := -weight.shape[1] % block_size:
        weight = F.pad(weight, (0, padding))
    rows, columns = weight.shape
    codes = torch.empty(rows, columns // 2, dtype=torch.uint8)
    scales = torch.empty(rows, columns // block_size, dtype=torch.float32)
    _quantize(*as_arrays(weight.contiguous(), codes, scales), tuple(midpoints.numpy()), block_size)
    return codes, scales


@host_kernel
def _quantize(weight: Any, codes: Any, scales: Any, midpoints: tuple[Any, ...], block_size: int) -> None:
    # Each loop is kept simple and free of branches, so that it is vectorised.
    normalized, unpacked = np.empty(weight.shape[1], np.float32), np.empty(weight.shape[1], np.uint8)
    for row in range(len(weight)):
        for block in range(scales.shape[1]):
            values, out = weight[row, block * block_size :], normalized[block * block_size :]
            largest = int32(0)
            for i in range(block_size):  # magnitudes compare as their bits do, and NaN then wins as it does in torch
                largest = max(largest, int32(to_bits(widen(values[i])) & 0x7FFFFFFF))
            scales[row, block] = scale = from_bits(largest)
            divisor = float32(_SMALLEST_SCALE) if scale < _SMALLEST_SCALE else scale
            for i in range(block_size):
                out[i] = widen(values[i]) / divisor
        for i in range(len(normalized)):
            code = int32(len(midpoints))
            for level in range(len(midpoints)):
                code = int32(code - (normalized[i] <= midpoints[level]))
            unpacked[i] = code
        packed = codes[row]
        for i in range(len(packed)):
            packed[i] = uint8(unpacked[2 * i] << 4 | unpacked[2 * i + 1])

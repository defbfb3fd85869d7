"""NF4, the 4-bit format of QLoRA, in plain tensors that shard by row."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_ext.kernels.nf4 import BLOCK_SIZE, dequantize_nf4
from torchtitan_ext.kernels.twins import uses_twin

# Quantiles of a normal distribution, scaled to [-1, 1] (Dettmers et al. 2023, appendix E).
LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
    -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
    0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
_MIDPOINTS = tuple((np.array(LEVELS[1:], np.float32) + np.array(LEVELS[:-1], np.float32)) / 2)


def blocks_per_row(columns: int) -> int:
    return math.ceil(columns / BLOCK_SIZE)


def _blocks(weight: Tensor) -> Tensor:
    return F.pad(weight.float(), (0, -weight.shape[1] % BLOCK_SIZE)).unflatten(1, (-1, BLOCK_SIZE))


def scales_of(weight: Tensor) -> Tensor:
    return _blocks(weight).abs().amax(-1)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, columns) to uint8 codes, two to a byte, and one fp32 scale for each block of a row."""
    if not weight.is_cpu:
        return quantize_with_torch(weight)
    from torchtitan_ext.kernels.nf4_host import quantize_on_host  # Numba takes a while to load

    return quantize_on_host(weight, _MIDPOINTS)


def quantize_with_torch(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The specification. Saved adapters were trained on these very codes, so not one bit of them may change."""
    scales = scales_of(weight)
    normalized = (_blocks(weight) / scales.clamp_min(torch.finfo(torch.float32).tiny).unsqueeze(-1)).flatten(1)
    midpoints = torch.tensor(_MIDPOINTS, device=weight.device)
    codes = torch.bucketize(normalized, midpoints, out_int32=True).to(torch.uint8)
    return codes[:, 0::2] << 4 | codes[:, 1::2], scales


def level_pairs(device: torch.device | str) -> Tensor:
    """(256, 2): the two levels that each byte stands for."""
    levels = torch.tensor(LEVELS)
    return torch.cartesian_prod(levels, levels).to(device)


def dequantize(
    codes: Tensor, scales: Tensor, columns: int, pairs: Tensor | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The weight. Pass `level_pairs` on a device, to save a copy to it."""
    pairs = level_pairs(codes.device) if pairs is None else pairs
    if uses_twin("nf4", codes.device):
        return dequantize_nf4(codes, scales, pairs, columns, dtype)
    return dequantize_with_torch(codes, scales, columns, pairs, dtype)


def dequantize_with_torch(codes: Tensor, scales: Tensor, columns: int, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    values = F.embedding(codes.int(), pairs).view(len(codes), -1, BLOCK_SIZE)
    return values.mul_(scales.unsqueeze(-1)).flatten(1)[:, :columns].to(dtype)

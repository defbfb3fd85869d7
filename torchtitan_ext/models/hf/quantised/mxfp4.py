"""MXFP4, as gpt-oss stores its experts: 32 four-bit floats share a power of two.

`X_blocks` is (experts, outputs, inputs / 32, 16) and `X_scales` is (experts, outputs, inputs / 32). An unquantised
folder has `X` the other way round, as (experts, inputs, outputs).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_ext.errors import UserError
from torchtitan_ext.models.hf.quantised.tensor import QuantizedTensor, as_factors, part
from torchtitan_ext.models.hf.tensor_files import StoredTensor

_BLOCK_SIZE = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of two exponent bits and one of mantissa, below the sign


def mxfp4_view(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    view = dict(stored)
    for name in dict.fromkeys(each.rpartition("_")[0] for each in stored if each.endswith(("_blocks", "_scales"))):
        blocks = part(stored, f"{name}_blocks", [torch.uint8])
        if len(blocks.shape) != 4 or blocks.shape[-1] != _BLOCK_SIZE // 2:
            raise UserError(f"{name}_blocks has shape {blocks.shape}, where MXFP4 has (experts, outputs, blocks, 16)")
        scales = part(stored, f"{name}_scales", [torch.uint8, torch.float8_e8m0fnu], blocks.shape[:-1])
        experts, outputs, blocks_per_output = scales.shape
        view[name] = _MXFP4Tensor((experts, blocks_per_output * _BLOCK_SIZE, outputs), blocks, scales)
        del view[f"{name}_blocks"], view[f"{name}_scales"]
    return view


@dataclass(frozen=True)
class _MXFP4Tensor(QuantizedTensor):
    shape: tuple[int, ...]
    blocks: StoredTensor
    exponents: StoredTensor

    dtype = stored_dtype = torch.bfloat16  # which holds two bits times a power of two exactly

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        out = torch.empty(len(rows), len(columns), dtype=self.dtype)
        for values, expert in zip(out, rows, strict=True):
            values.copy_(self._expert(expert).t().flatten()[columns.start : columns.stop])
        return out

    def _expert(self, expert: int) -> Tensor:
        """(outputs, inputs)."""
        row, block_count = range(expert, expert + 1), math.prod(self.exponents.shape[1:])
        levels = torch.tensor([*_MAGNITUDES, *(-each for each in _MAGNITUDES)])
        pairs = torch.cartesian_prod(levels, levels).flip(1)  # a byte's low half comes first
        values = F.embedding(self.blocks.read(row, range(block_count * _BLOCK_SIZE // 2)).int(), pairs)
        scales = as_factors(self.exponents.read(row, range(block_count)))
        return values.view(-1, _BLOCK_SIZE).mul_(scales.view(-1, 1)).to(self.dtype).view(self.shape[2], -1)

"""MXFP4, as gpt-oss stores its experts: 32 four-bit floats share a power of two.

`X_blocks` is (experts, outputs, inputs / 32, 16) and `X_scales` is (experts, outputs, inputs / 32). An unquantised
folder has `X` the other way round, as (experts, inputs, outputs).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_ext.errors import UserError
from torchtitan_ext.models.hf.quantised.tensor import QuantizedTensor, part
from torchtitan_ext.models.hf.tensor_files import StoredMatrix, StoredTensor, read_whole
from torchtitan_ext.models.spec import Storage
from torchtitan_ext.nn.mxfp4 import BLOCK_SIZE, dequantize


def mxfp4_view(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    view = dict(stored)
    for name in dict.fromkeys(each.rpartition("_")[0] for each in stored if each.endswith(("_blocks", "_scales"))):
        blocks = part(stored, f"{name}_blocks", [torch.uint8])
        if len(blocks.shape) != 4 or blocks.shape[-1] != BLOCK_SIZE // 2:
            raise UserError(f"{name}_blocks has shape {blocks.shape}, where MXFP4 has (experts, outputs, blocks, 16)")
        scales = part(stored, f"{name}_scales", [torch.uint8, torch.float8_e8m0fnu], blocks.shape[:-1])
        experts, outputs, blocks_per_output = scales.shape
        view[name] = _MXFP4Tensor((experts, blocks_per_output * BLOCK_SIZE, outputs), blocks, scales)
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
            values.copy_(read_whole(self._matrix(expert)).t().flatten()[columns.start : columns.stop])
        return out

    def matrices(self, is_transposed: bool) -> list[StoredTensor]:
        return [self._matrix(expert) for expert in range(self.shape[0])] if is_transposed else []

    def _matrix(self, expert: int) -> StoredTensor:
        _, inputs, outputs = self.shape
        blocks = StoredMatrix(self.blocks, expert, (outputs, inputs // 2))
        exponents = StoredMatrix(self.exponents, expert, (outputs, inputs // BLOCK_SIZE))
        return _MXFP4Matrix((outputs, inputs), blocks, exponents)


@dataclass(frozen=True)
class _MXFP4Matrix(QuantizedTensor):
    shape: tuple[int, ...]
    blocks: StoredTensor
    exponents: StoredTensor

    dtype = stored_dtype = torch.bfloat16

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        values = dequantize(self.codes(rows), self.scales(rows).view(torch.uint8), self.dtype)
        return values[:, columns.start : columns.stop].contiguous()

    @property
    def storage(self) -> Storage:
        return "mxfp4"

    def codes(self, rows: Sequence[int]) -> Tensor:
        return self.blocks.read(rows, range(self.blocks.shape[1]))

    def scales(self, rows: Sequence[int]) -> Tensor:
        exponents = self.exponents.read(rows, range(blocks := self.exponents.shape[1])).view(torch.uint8)
        return F.pad(exponents, (0, -blocks % 4)).view(torch.float32)

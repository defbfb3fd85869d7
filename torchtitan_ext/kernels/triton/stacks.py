"""Reads a tile of a stack of experts, and dequantises it in registers. No dequantised weight reaches memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.triton.tiles import rounded

PLAIN, NF4, MXFP4, FP8 = map(tl.constexpr, range(4))


class Storage(NamedTuple):
    kind: int = PLAIN.value
    row_length: int = 0  # in values or in bytes of codes, with any padding
    scales_per_row: int = 0

    @classmethod
    def of(cls, stack: Tensor | None, scales: Tensor | None = None, levels: Tensor | None = None) -> "Storage":
        if stack is None or scales is None:
            return cls(row_length=0 if stack is None else stack.shape[1])
        kind = NF4 if levels is not None else MXFP4 if scales.dtype == torch.uint8 else FP8
        return cls(kind.value, stack.shape[1], scales.shape[1])


@triton.jit
def _as_fp16(bits: tl.tensor) -> tl.tensor:
    """Reads a smaller float, subnormals too, on any card. The scale makes up for the exponents' different biases."""
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def weight_tile(
    stack: tl.tensor, scales: tl.tensor, levels: tl.tensor, row: tl.tensor, is_row: tl.tensor, first: tl.tensor,
    dtype: tl.constexpr, KIND: tl.constexpr, ROW_LENGTH: tl.constexpr, SCALES_PER_ROW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`row` is a column of row numbers, and `first` a multiple of COLUMNS. Values outside the stack are finite."""
    LENGTH: tl.constexpr = COLUMNS // (2 if KIND == NF4 else 2 if KIND == MXFP4 else 1)
    column = first // COLUMNS * LENGTH + tl.arange(0, LENGTH)[None, :]
    tile = tl.load(stack + row * ROW_LENGTH + column, is_row & (column < ROW_LENGTH), other=0)
    if KIND != PLAIN:
        byte = tile.to(tl.int32)
        if KIND == NF4:
            values = tl.join(tl.load(levels + (byte >> 4)), tl.load(levels + (byte & 15)))
        elif KIND == MXFP4:
            low, high = (byte & 8) << 12 | (byte & 7) << 9, (byte & 128) << 8 | (byte & 112) << 5
            values = tl.join(_as_fp16(low), _as_fp16(high))
        else:
            values = _as_fp16((byte & 128) << 8 | (byte & 127) << 7)
        BLOCK_SIZE: tl.constexpr = 64 if KIND == NF4 else 32 if KIND == MXFP4 else 128
        BLOCKS: tl.constexpr = (COLUMNS + BLOCK_SIZE - 1) // BLOCK_SIZE
        block = first // BLOCK_SIZE + tl.arange(0, BLOCKS)[None, :]
        scale = tl.load(scales + row * SCALES_PER_ROW + block, is_row & (block < SCALES_PER_ROW), other=0)
        if KIND == MXFP4:
            scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 2.0**14
        elif KIND == FP8:
            scale *= 2.0**8
        values = tl.reshape(values, (ROWS, BLOCKS, COLUMNS // BLOCKS)) * scale[:, :, None]
        tile = rounded(tl.reshape(values, (ROWS, COLUMNS)), dtype)
    return tile

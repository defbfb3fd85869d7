"""Dequantises NF4. A row of a tile is one block: the 32 bytes of codes that share a scale."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.triton.launch import launch
from torchtitan_ext.kernels.triton.tiles import store, tile_for


@triton.jit(do_not_specialize=["blocks"])
def _dequantize(
    codes: tl.tensor, scales: tl.tensor, level_pairs: tl.tensor, weights: tl.tensor, blocks: tl.tensor,
    BLOCKS_PER_ROW: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    byte_at = block * (BLOCK_SIZE // 2) + tl.arange(0, BLOCK_SIZE // 2)[None, :]
    byte = tl.load(codes + byte_at, block < blocks, other=0).to(tl.int32)
    scale = tl.load(scales + byte_at // (BLOCK_SIZE // 2), block < blocks, other=0.0)
    # The first 16 pairs end in the 16 levels. They lie in one line of the cache, which the whole table would not.
    first, second = tl.load(level_pairs + 2 * (byte >> 4) + 1), tl.load(level_pairs + 2 * (byte & 15) + 1)
    values = tl.reshape(tl.join(first * scale, second * scale), (BLOCKS, BLOCK_SIZE))
    if WIDTH == BLOCKS_PER_ROW * BLOCK_SIZE:
        store(weights + block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :], values, block < blocks)
    else:  # each row's last block is padded
        column = block % BLOCKS_PER_ROW * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
        store(weights + block // BLOCKS_PER_ROW * WIDTH + column, values, (block < blocks) & (column < WIDTH))


def dequantize_nf4(
    codes: Tensor, scales: Tensor, level_pairs: Tensor, columns: int, dtype: torch.dtype, weight: Tensor
) -> None:
    blocks, blocks_per_row = scales.numel(), scales.shape[1]
    tile = tile_for(2 * codes.shape[1] // blocks_per_row)
    arguments = codes, scales, level_pairs, weight, blocks, blocks_per_row, columns
    launch(_dequantize, tile.grid(blocks, 1), tile, *arguments, values_per_thread=8)

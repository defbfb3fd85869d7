"""Turns each adjacent pair of a head's values by its token's angle. A row is one token's heads."""

import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.triton.launch import launch
from torchtitan_ext.kernels.triton.tiles import load, own_tile, store, tile_for


@triton.jit(do_not_specialize=["rows", "rope_rows"])
def _rotate(
    inputs: tl.tensor, rope: tl.tensor, outputs: tl.tensor, sign: tl.tensor, rows: tl.tensor, rope_rows: tl.tensor,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    # Sequences that are not packed share their rows of `rope`.
    turn = load(rope + row % rope_rows * HEAD_DIM + column % HEAD_DIM, inside)
    cos, sin = tl.split(tl.reshape(turn, (ROWS, COLUMNS // 2, 2)))
    a, b = tl.split(tl.reshape(load(inputs + at, inside), (ROWS, COLUMNS // 2, 2)))
    sin *= sign
    store(outputs + at, tl.reshape(tl.join(a * cos - b * sin, a * sin + b * cos), (ROWS, COLUMNS)), inside)


def rotate(x: Tensor, rope: Tensor, backwards: bool, output: Tensor) -> None:
    heads, head_dim = x.shape[-2:]
    width, sign = heads * head_dim, -1.0 if backwards else 1.0
    rows, rope_rows, tile = x.numel() // width, rope.numel() // head_dim, tile_for(width)
    launch(_rotate, tile.grid(rows, width), tile, x, rope, output, sign, rows, rope_rows, head_dim, width)

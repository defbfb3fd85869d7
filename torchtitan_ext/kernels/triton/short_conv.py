"""silu(a depthwise causal convolution), and its gradients. A row of another example is never loaded."""

import functools

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.examples import example_starts
from torchtitan_ext.kernels.short_conv import ROWS_PER_PARTIAL_SUM
from torchtitan_ext.kernels.triton.launch import launch
from torchtitan_ext.kernels.triton.tiles import TILE_NUMEL, Tile, load, own_tile, store
from torchtitan_ext.machine.device import upload


@triton.jit
def _tap(weights: tl.tensor, column: tl.tensor, back: tl.tensor, TAPS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The weights of the token that is `back` rows earlier."""
    return load(weights + column * TAPS + (TAPS - 1 - back), column < WIDTH)


@triton.jit
def _convolved(
    xs: tl.tensor, weights: tl.tensor, row: tl.tensor, column: tl.tensor, reach: tl.tensor,
    TAPS: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each row sees `reach` rows before it. One whose reach is negative gives zeros."""
    total = tl.zeros((row.shape[0], column.shape[1]), tl.float32)
    for back in tl.static_range(TAPS):
        x = load(xs + (row - back) * WIDTH + column, (back <= reach) & (column < WIDTH))
        total += x * _tap(weights, column, back, TAPS, WIDTH)
    return total


@triton.jit(do_not_specialize=["rows"])
def _forward(
    xs: tl.tensor, weights: tl.tensor, reaches: tl.tensor, outputs: tl.tensor,
    rows: tl.tensor, TAPS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    total = _convolved(xs, weights, row, column, tl.load(reaches + row, row < rows, other=-1), TAPS, WIDTH)
    store(outputs + row * WIDTH + column, total * tl.sigmoid(total), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    grads: tl.tensor, xs: tl.tensor, weights: tl.tensor, reaches: tl.tensor, x_grads: tl.tensor, sums: tl.tensor,
    rows: tl.tensor, TRAINS_WEIGHT: tl.constexpr, TAPS: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A row's gradient comes from the rows that see it, whose convolutions are computed again from the cache."""
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    x, x_grad = load(xs + row * WIDTH + column, inside), tl.zeros((ROWS, COLUMNS), tl.float32)
    for ahead in tl.static_range(TAPS):
        later = row + ahead
        reach = tl.load(reaches + later, later < rows, other=-1)
        reach = tl.where(ahead <= reach, reach, -1)
        total = _convolved(xs, weights, later, column, reach, TAPS, WIDTH)
        sigmoid = tl.sigmoid(total)
        grad = load(grads + later * WIDTH + column, (reach >= 0) & (column < WIDTH))
        grad *= sigmoid * (1 + total * (1 - sigmoid))
        x_grad += grad * _tap(weights, column, ahead, TAPS, WIDTH)
        if TRAINS_WEIGHT:
            own_sums = sums + (tl.program_id(0).to(tl.int64) * TAPS + (TAPS - 1 - ahead)) * WIDTH
            tl.store(own_sums + column, tl.sum(grad * x, axis=0, keep_dims=True), column < WIDTH)
    store(x_grads + row * WIDTH + column, x_grad, inside)


@functools.lru_cache(maxsize=64)  # every block asks again
def _reaches(starts: tuple[int, ...], taps: int, device: torch.device) -> Tensor:
    """For each token, how many of those before it are within its taps and its example."""
    places = np.arange(starts[-1]) - np.repeat(starts[:-1], np.diff(starts))
    return upload(torch.from_numpy(np.minimum(places, taps - 1).astype(np.int8)), device)


def _tile(width: int) -> Tile:
    return Tile(ROWS_PER_PARTIAL_SUM, min(triton.next_power_of_2(width), TILE_NUMEL // ROWS_PER_PARTIAL_SUM))


def short_conv(x: Tensor, weight: Tensor, positions: Tensor | None, output: Tensor) -> None:
    (width, taps), rows, tile = weight.shape, x.shape[0] * x.shape[1], _tile(len(weight))
    reaches = _reaches(example_starts(x, positions), taps, x.device)
    launch(_forward, tile.grid(rows, width), tile, x, weight, reaches, output, rows, taps, width)


def short_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, positions: Tensor | None, trains_weight: bool, x_grad: Tensor, sums: Tensor
) -> None:
    (width, taps), rows, tile = weight.shape, x.shape[0] * x.shape[1], _tile(len(weight))
    tensors = grad, x, weight, _reaches(example_starts(x, positions), taps, x.device), x_grad, sums
    launch(_backward, tile.grid(rows, width), tile, *tensors, rows, trains_weight, taps, width)

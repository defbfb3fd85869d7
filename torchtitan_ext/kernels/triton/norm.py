"""RMSNorm. A program holds whole rows, so backward finds their scales again for less than reading them would cost."""

import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.norm import ROWS_PER_PARTIAL_SUM
from torchtitan_ext.kernels.triton.launch import launch
from torchtitan_ext.kernels.triton.tiles import Tile, load, own_tile, rounded, store, tile_for, widened


@triton.jit
def _inverse_rms(x: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps)


@triton.jit(do_not_specialize=["rows"])
def _forward(
    inputs: tl.tensor, branches: tl.tensor, weights: tl.tensor, totals: tl.tensor, outputs: tl.tensor, eps: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    x = load(inputs + at, inside)
    if branches is not None:
        total = rounded(x + load(branches + at, inside), totals.dtype.element_ty)
        tl.store(totals + at, total, inside)
        x = widened(total)  # what backward will read
    store(outputs + at, x * _inverse_rms(x, eps, WIDTH) * load(weights + column, column < WIDTH), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    grads: tl.tensor, residual_grads: tl.tensor, inputs: tl.tensor, weights: tl.tensor,
    input_grads: tl.tensor, partial_sums: tl.tensor, eps: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, TILES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)[None, :]
    weight = load(weights + column, column < WIDTH)
    weight_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(TILES):
        row = (program * TILES + index) * ROWS + tl.arange(0, ROWS)[:, None]
        at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        x, grad = load(inputs + at, inside), load(grads + at, inside)
        inverse_rms = _inverse_rms(x, eps, WIDTH)
        unit, unit_grad = x * inverse_rms, grad * weight
        # Stretching a row changes nothing, so the gradient loses its part along the row.
        x_grad = inverse_rms * (unit_grad - unit * (tl.sum(unit_grad * unit, 1)[:, None] / WIDTH))
        if residual_grads is not None:
            x_grad += load(residual_grads + at, inside)
        store(input_grads + at, x_grad, inside)
        weight_grad += tl.where(inside, grad * unit, 0.0)
    if partial_sums is not None:
        tl.store(partial_sums + program * WIDTH + column, tl.sum(weight_grad, 0)[None, :], column < WIDTH)


def add_rms_norm(
    x: Tensor, branch: Tensor | None, weight: Tensor, eps: float, total: Tensor | None, output: Tensor
) -> None:
    width = x.shape[-1]
    rows, tile = x.numel() // width, tile_for(width, width)
    launch(_forward, tile.grid(rows, width), tile, x, branch, weight, total, output, eps, rows, width)


def rms_norm(x: Tensor, weight: Tensor, eps: float, output: Tensor) -> None:
    add_rms_norm(x, None, weight, eps, None, output)


def rms_norm_backward(
    grad: Tensor, residual_grad: Tensor | None, x: Tensor, weight: Tensor, eps: float, trains_weight: bool,
    x_grad: Tensor, partial_sums: Tensor,
) -> None:  # fmt: skip
    width = x.shape[-1]
    rows, tile = x.numel() // width, tile_for(width, width)
    program_rows = ROWS_PER_PARTIAL_SUM if trains_weight else tile.rows
    tile = Tile(min(tile.rows, program_rows), tile.columns)
    launch(
        _backward, (-(-rows // program_rows), 1), tile,
        grad, residual_grad, x, weight, x_grad, partial_sums if trains_weight else None, eps,
        rows, width, program_rows // tile.rows,
    )  # fmt: skip

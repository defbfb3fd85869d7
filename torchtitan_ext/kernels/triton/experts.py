"""Copies tokens to their rows and sums them back, and gates rows that hold both halves of an expert's first matmul."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.triton.launch import launch
from torchtitan_ext.kernels.triton.swiglu import sigmoid_and_slope
from torchtitan_ext.kernels.triton.tiles import load, own_tile, store, tile_for


@triton.jit(do_not_specialize=["tokens"])
def _copy(
    x: tl.tensor, places: tl.tensor, rows: tl.tensor,
    tokens: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, column, inside = own_tile(tokens, WIDTH, TOKENS, COLUMNS)
    values = tl.load(x + token * WIDTH + column, inside)
    for choice in tl.static_range(TOP_K):
        row = tl.load(places + token * TOP_K + choice, token < tokens, other=0)
        tl.store(rows + row * WIDTH + column, values, inside)


@triton.jit(do_not_specialize=["tokens"])
def _sum(
    rows: tl.tensor, places: tl.tensor, weights: tl.tensor, sums: tl.tensor,
    tokens: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, column, inside = own_tile(tokens, WIDTH, TOKENS, COLUMNS)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in tl.static_range(TOP_K):
        row = tl.load(places + token * TOP_K + choice, token < tokens, other=0)
        values = load(rows + row * WIDTH + column, inside)
        if weights is not None:
            values *= load(weights + token * TOP_K + choice, token < tokens)
        total += values
    store(sums + token * WIDTH + column, total, inside)


@triton.jit(do_not_specialize=["tokens"])
def _sum_backward(
    grads: tl.tensor, rows: tl.tensor, places: tl.tensor, weights: tl.tensor, row_grads: tl.tensor,
    weight_grads: tl.tensor,
    tokens: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile has whole rows, since a weight's gradient is a sum along one."""
    token, column, inside = own_tile(tokens, WIDTH, TOKENS, COLUMNS)
    grad = load(grads + token * WIDTH + column, inside)
    for choice in range(TOP_K):
        own = token * TOP_K + choice
        at = tl.load(places + own, token < tokens, other=0) * WIDTH + column
        store(weight_grads + own, tl.sum(grad * load(rows + at, inside), 1, keep_dims=True), token < tokens)
        store(row_grads + at, grad * load(weights + own, token < tokens), inside)


@triton.jit
def _pairs(row: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """Where the tile's interleaved values are. Read as one run, they are vectorised."""
    column = 2 * tl.program_id(1) * COLUMNS + tl.arange(0, 2 * COLUMNS)[None, :]
    return 2 * row * WIDTH + column, (row < rows) & (column < 2 * WIDTH)


@triton.jit
def _halves(
    both: tl.tensor, rows: tl.tensor,
    IS_INTERLEAVED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tuple:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    if IS_INTERLEAVED:
        at, is_pair = _pairs(row, rows, WIDTH, COLUMNS)
        gate, up = tl.split(tl.reshape(load(both + at, is_pair), (ROWS, COLUMNS, 2)))
    else:
        at = 2 * row * WIDTH + column
        gate, up = load(both + at, inside), load(both + at + WIDTH, inside)
    return gate, up


@triton.jit
def _limited(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tuple:
    """A NaN stays one, as it does in torch."""
    return tl.where(gate > limit, limit, gate), tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))


@triton.jit(do_not_specialize=["rows"])
def _gate(
    both: tl.tensor, outputs: tl.tensor, rows: tl.tensor,
    IS_INTERLEAVED: tl.constexpr, IS_GELU: tl.constexpr, slope: tl.tensor, limit: tl.tensor, shift: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    gate, up = _halves(both, rows, IS_INTERLEAVED, WIDTH, ROWS, COLUMNS)
    gate, up = _limited(gate, up, limit)
    sigmoid, _ = sigmoid_and_slope(gate * slope, IS_GELU)
    store(outputs + row * WIDTH + column, gate * sigmoid * (up + shift), inside)


@triton.jit(do_not_specialize=["rows"])
def _gate_backward(
    grads: tl.tensor, both: tl.tensor, both_grads: tl.tensor, rows: tl.tensor,
    IS_INTERLEAVED: tl.constexpr, IS_GELU: tl.constexpr, slope: tl.tensor, limit: tl.tensor, shift: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    grad = load(grads + row * WIDTH + column, inside)
    given_gate, given_up = _halves(both, rows, IS_INTERLEAVED, WIDTH, ROWS, COLUMNS)
    gate, up = _limited(given_gate, given_up, limit)
    sigmoid, steepness = sigmoid_and_slope(gate * slope, IS_GELU)
    gate_grad = tl.where(given_gate > limit, 0.0, grad * (up + shift) * sigmoid * (1 + steepness * (1 - sigmoid)))
    up_grad = tl.where(tl.abs(given_up) > limit, 0.0, grad * gate * sigmoid)
    if IS_INTERLEAVED:
        at, is_pair = _pairs(row, rows, WIDTH, COLUMNS)
        store(both_grads + at, tl.reshape(tl.join(gate_grad, up_grad), (ROWS, 2 * COLUMNS)), is_pair)
    else:
        store(both_grads + 2 * row * WIDTH + column, gate_grad, inside)
        store(both_grads + (2 * row + 1) * WIDTH + column, up_grad, inside)


def _by_token(kernel: triton.JITFunction, places: Tensor, *tensors: Tensor | None, is_whole: bool = False) -> None:
    (tokens, top_k), width = places.shape, tensors[0].shape[1]  # type: ignore[union-attr]
    tile = tile_for(width, width if is_whole else None)
    launch(kernel, tile.grid(tokens, width), tile, *tensors, tokens, top_k, width)


def copy_to_rows(x: Tensor, places: Tensor, rows: Tensor) -> None:
    _by_token(_copy, places, x, places, rows)


def sum_rows(rows: Tensor, places: Tensor, weights: Tensor | None, sums: Tensor) -> None:
    _by_token(_sum, places, rows, places, weights, sums)


def sum_rows_backward(grad: Tensor, rows: Tensor, places: Tensor, weights: Tensor, *gradients: Tensor) -> None:
    _by_token(_sum_backward, places, grad, rows, places, weights, *gradients, is_whole=True)


def _by_row(kernel: triton.JITFunction, half: Tensor, tensors: tuple[Tensor, ...], gating: list[Any]) -> None:
    rows, width = half.shape
    tile = tile_for(width, 256)  # experts are narrow, and seldom a power of two wide
    launch(kernel, tile.grid(rows, width), tile, *tensors, rows, *gating, width)


def gate_rows(both: Tensor, *gating_and_output: Any) -> None:
    *gating, output = gating_and_output
    _by_row(_gate, output, (both, output), gating)


def gate_rows_backward(grad: Tensor, both: Tensor, *gating_and_output: Any) -> None:
    *gating, both_grad = gating_and_output
    _by_row(_gate_backward, grad, (grad, both, both_grad), gating)

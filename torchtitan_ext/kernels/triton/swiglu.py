"""silu(gate) x up, and its gradients."""

import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.triton.tiles import load, own_tile, store, tile_for


@triton.jit(do_not_specialize=["rows"])
def _forward(
    gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    gate, up = load(gates + at, inside), load(ups + at, inside)
    store(outputs + at, gate * tl.sigmoid(gate) * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    grads: tl.tensor, gates: tl.tensor, ups: tl.tensor, gate_grads: tl.tensor, up_grads: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    grad, gate, up = load(grads + at, inside), load(gates + at, inside), load(ups + at, inside)
    sigmoid = tl.sigmoid(gate)
    store(gate_grads + at, grad * up * sigmoid * (1 + gate * (1 - sigmoid)), inside)
    store(up_grads + at, grad * gate * sigmoid, inside)


def _launch(kernel: triton.JITFunction, *tensors: Tensor) -> None:
    width = tensors[0].shape[-1]
    rows, tile = tensors[0].numel() // width, tile_for(width)
    kernel[tile.grid(rows, width)](*tensors, rows, width, *tile, **tile.options())


def swiglu(gate: Tensor, up: Tensor, output: Tensor) -> None:
    _launch(_forward, gate, up, output)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, gate_grad: Tensor, up_grad: Tensor) -> None:
    _launch(_backward, grad, gate, up, gate_grad, up_grad)

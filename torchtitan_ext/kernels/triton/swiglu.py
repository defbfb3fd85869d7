"""silu(gate) x up or gelu(gate) x up, and their gradients. Both activations are gate x sigmoid(z), for some z."""

import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.triton.launch import launch
from torchtitan_ext.kernels.triton.tiles import load, own_tile, store, tile_for


@triton.jit
def sigmoid_and_slope(gate: tl.tensor, IS_GELU: tl.constexpr) -> tuple:
    """sigmoid(z), and gate x dz/dgate."""
    z, slope = gate, gate
    if IS_GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u), where u is sqrt(2 / pi) x (gate + 0.044715 gate^3)
        linear, cubic = 1.5957691216057308 * gate, 0.044715 * gate * gate
        z, slope = linear * (1 + cubic), linear * (1 + 3 * cubic)
    return tl.sigmoid(z), slope


@triton.jit(do_not_specialize=["rows"])
def _forward(
    gates: tl.tensor, ups: tl.tensor, outputs: tl.tensor,
    rows: tl.tensor, IS_GELU: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    gate, up = load(gates + at, inside), load(ups + at, inside)
    sigmoid, _ = sigmoid_and_slope(gate, IS_GELU)
    store(outputs + at, gate * sigmoid * up, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    grads: tl.tensor, gates: tl.tensor, ups: tl.tensor, gate_grads: tl.tensor, up_grads: tl.tensor,
    rows: tl.tensor, IS_GELU: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    at = row * WIDTH + column
    grad, gate, up = load(grads + at, inside), load(gates + at, inside), load(ups + at, inside)
    sigmoid, slope = sigmoid_and_slope(gate, IS_GELU)
    store(gate_grads + at, grad * up * sigmoid * (1 + slope * (1 - sigmoid)), inside)
    store(up_grads + at, grad * gate * sigmoid, inside)


def _launch(kernel: triton.JITFunction, is_gelu: bool, *tensors: Tensor) -> None:
    width = tensors[0].shape[-1]
    rows, tile = tensors[0].numel() // width, tile_for(width)
    launch(kernel, tile.grid(rows, width), tile, *tensors, rows, is_gelu, width)


def swiglu(gate: Tensor, up: Tensor, is_gelu: bool, output: Tensor) -> None:
    _launch(_forward, is_gelu, gate, up, output)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor, is_gelu: bool, gate_grad: Tensor, up_grad: Tensor) -> None:
    _launch(_backward, is_gelu, grad, gate, up, gate_grad, up_grad)

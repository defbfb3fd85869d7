"""Cross-entropy. Rows whose label is negative are not trained, and their logits are not read."""

import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels.triton.launch import launch
from torchtitan_ext.kernels.triton.tiles import load, own_tile, store, tile_for

_MAX_COLUMNS = 8192  # of a row at one time. A program goes through a whole row, so it needs many loads in flight

# A chunk's labels begin anywhere in those of the batch, and each alignment would be compiled anew.
_VARYING = ["labels", "first_id", "rows"]


@triton.jit(do_not_specialize=_VARYING)
def _statistics(
    logits: tl.tensor, labels: tl.tensor, first_id: tl.tensor, log_normalizers: tl.tensor, label_logits: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, _inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    label = tl.load(labels + row, row < rows, other=-1)
    # Online softmax: the sum is of exp(logit - largest), and is rescaled whenever a larger one turns up.
    largest, total = tl.full((ROWS, 1), -1e38, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        in_row = start + column < WIDTH
        x = tl.where(in_row, load(logits + row * WIDTH + start + column, in_row & (label >= 0)), -float("inf"))
        larger = tl.maximum(largest, tl.max(x, 1)[:, None])
        total = total * tl.exp(largest - larger) + tl.sum(tl.exp(x - larger), 1)[:, None]
        largest = larger
    tl.store(log_normalizers + row, largest + tl.log(total), row < rows)
    target = label - first_id
    tl.store(label_logits + row, load(logits + row * WIDTH + target, (target >= 0) & (target < WIDTH)), row < rows)


@triton.jit(do_not_specialize=_VARYING)
def _gradient(
    logits: tl.tensor, labels: tl.tensor, first_id: tl.tensor, log_normalizers: tl.tensor, scale: tl.tensor,
    rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = own_tile(rows, WIDTH, ROWS, COLUMNS)
    at, label = row * WIDTH + column, tl.load(labels + row, row < rows, other=-1)
    probability = tl.exp(load(logits + at, inside & (label >= 0)) - load(log_normalizers + row, row < rows))
    gradient = (probability - tl.where(column == label - first_id, 1.0, 0.0)) * tl.load(scale)
    store(logits + at, tl.where(label >= 0, gradient, 0.0), inside)


def logit_statistics(
    logits: Tensor, labels: Tensor, first_id: int, log_normalizer: Tensor, label_logit: Tensor
) -> None:
    (rows, width), tile = logits.shape, tile_for(logits.shape[1], _MAX_COLUMNS)
    launch(_statistics, tile.grid(rows, 1), tile, logits, labels, first_id, log_normalizer, label_logit, rows, width)


def logits_to_gradient(logits: Tensor, labels: Tensor, first_id: int, log_normalizer: Tensor, scale: Tensor) -> None:
    (rows, width), tile = logits.shape, tile_for(logits.shape[1])
    launch(_gradient, tile.grid(rows, width), tile, logits, labels, first_id, log_normalizer, scale, rows, width)

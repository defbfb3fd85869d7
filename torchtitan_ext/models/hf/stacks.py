"""A folder's experts, read as the rows of one matrix: (experts x outputs, inputs)."""

import functools
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.models.hf.quantised.tensor import QuantizedTensor
from torchtitan_ext.models.hf.tensor_files import StoredMatrix, StoredTensor
from torchtitan_ext.models.spec import Storage


def matrices_of(stack: StoredTensor, is_transposed: bool) -> list[StoredTensor]:
    """Each expert's part of a tensor that has a dimension for them, as (outputs, inputs). A bias has one input."""
    if isinstance(stack, QuantizedTensor) and (own := stack.matrices(is_transposed)):
        return own
    experts, rows, columns = (*stack.shape, 1)[:3]
    matrices: list[StoredTensor] = [StoredMatrix(stack, expert, (rows, columns)) for expert in range(experts)]
    return [_Transposed(each) for each in matrices] if is_transposed else matrices


@dataclass(frozen=True)
class _Transposed:
    matrix: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1]

    @property
    def dtype(self) -> torch.dtype | None:
        return self.matrix.dtype

    @property
    def stored_dtype(self) -> torch.dtype | None:
        return self.matrix.stored_dtype

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        return self.matrix.read(columns, range(self.shape[0])).T[list(rows)]


class Joined(QuantizedTensor):
    """Matrices one below the other. If they are quantised alike, it has their codes and scales."""

    def __init__(self, parts: Sequence[StoredTensor], shape: tuple[int, ...]) -> None:
        self.shape, self._parts = shape, parts
        self.dtype = self.stored_dtype = parts[0].dtype  # type: ignore[assignment]
        self._starts = list(accumulate((part.shape[0] for part in parts), initial=0))

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        if not rows:
            return torch.empty(0, len(columns), dtype=self.dtype)
        return self._by_part(rows, lambda part, own: part.read(own, columns))

    @functools.cached_property
    def storage(self) -> Storage | None:
        storages = {part.storage if isinstance(part, QuantizedTensor) else None for part in self._parts}
        return storages.pop() if len(storages) == 1 else None

    def codes(self, rows: Sequence[int]) -> Tensor:
        return self._by_part(rows, lambda part, own: part.codes(own))

    def scales(self, rows: Sequence[int]) -> Tensor:
        return self._by_part(rows, lambda part, own: part.scales(own))

    def _by_part(self, rows: Sequence[int], read: Callable[[Any, Sequence[int]], Tensor]) -> Tensor:
        pieces = []
        for number, run in groupby(rows, lambda row: bisect_right(self._starts, row) - 1):
            own = [row - self._starts[number] for row in run]
            pieces.append(read(self._parts[number], range(own[0], own[-1] + 1) if isinstance(rows, range) else own))
        return torch.cat(pieces)

"""Where a unit's optimizer state lives: in memory, or in a file."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from torchtitan_ext.machine.device import host_zeros
from torchtitan_ext.machine.state_file import StateFile


class StateStore(Protocol):
    """Flat arrays of one length, zero at first. Threads may open windows that do not overlap."""

    def window(self, chunk: slice, modify: bool = True) -> AbstractContextManager[Sequence[Tensor]]: ...


class InMemory:
    def __init__(self, dtypes: Sequence[torch.dtype], numel: int, device: torch.device) -> None:
        self._arrays = [
            host_zeros(numel, dtype) if device.type == "cpu" else torch.zeros(numel, dtype=dtype, device=device)
            for dtype in dtypes
        ]

    def window(self, chunk: slice, modify: bool = True) -> AbstractContextManager[Sequence[Tensor]]:
        return contextlib.nullcontext([array[chunk] for array in self._arrays])


class OnDisk:
    def __init__(self, dtypes: Sequence[torch.dtype], numel: int, file: StateFile) -> None:
        self._file = file
        self._arrays = [(dtype, file.reserve(numel * dtype.itemsize)) for dtype in dtypes]

    @contextlib.contextmanager
    def window(self, chunk: slice, modify: bool = True) -> Iterator[Sequence[Tensor]]:
        parts = [
            (self._file.buffer(slot, chunk.stop - chunk.start, dtype), offset + chunk.start * dtype.itemsize)
            for slot, (dtype, offset) in enumerate(self._arrays)
        ]
        for buffer, offset in parts:
            self._file.transfer(buffer, offset, write=False)
        yield [buffer for buffer, _ in parts]
        if modify:
            for buffer, offset in parts:
                self._file.transfer(buffer, offset, write=True)

"""Optimizer state on a disk."""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.sizes import format_size


def transfer(descriptor: int, tensor: Tensor, offset: int, write: bool) -> None:
    """All of a host tensor's bytes, to or from a file. Threads may share the descriptor."""
    left = tensor.view(torch.uint8).numpy().data
    while left:
        done = (os.pwritev if write else os.preadv)(descriptor, [left], offset)
        if not done:
            raise OSError("the file ends early")
        left, offset = left[done:], offset + done


class StateFile:
    """One rank's file. It has no name, so the system removes it however the process ends."""

    def __init__(self, folder: Path, setting: str = "the folder") -> None:
        """`setting` is what messages call the folder."""
        self._folder, self._place = folder, f"{setting} ({folder})"
        self._size_bytes = 0
        self._thread = threading.local()
        with self._explaining("create a file"):
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - it lives until `close`

    def check_space(self, size_bytes: int) -> None:
        if size_bytes > (free_bytes := shutil.disk_usage(self._folder).free):
            raise UserError(
                f"{self._place} has {format_size(free_bytes)} free, but the optimizer state "
                f"needs {format_size(size_bytes)}. Free some space, choose another folder, or use compact state."
            )

    def reserve(self, size_bytes: int) -> int:
        """The offset of that many zero bytes. Their blocks are claimed now, so the disk cannot fill up under them."""
        offset = self._size_bytes
        if size_bytes:
            with self._explaining("reserve space"):
                os.posix_fallocate(self._file.fileno(), offset, size_bytes)
        self._size_bytes += size_bytes
        return offset

    def buffer(self, slot: int, numel: int, dtype: torch.dtype) -> Tensor:
        """This thread's buffer of that number. It is kept, since new pages cost as much as the update."""
        kept, size_bytes = vars(self._thread), numel * dtype.itemsize
        if len(kept.get(str(slot), ())) < size_bytes:
            kept[str(slot)] = torch.empty(size_bytes, dtype=torch.uint8)
        return kept[str(slot)][:size_bytes].view(dtype)

    def transfer(self, tensor: Tensor, offset: int, write: bool) -> None:
        with self._explaining("write" if write else "read"):
            transfer(self._file.fileno(), tensor, offset, write)

    def close(self) -> None:
        self._file.close()

    @contextlib.contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Could not {action} in {self._place}: {error.strerror or error}. "
                "Choose a folder that can be written and has room for the optimizer state."
            ) from error

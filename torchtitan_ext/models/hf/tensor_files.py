"""Reads rows of the tensors in a weights file, leaving none of the file in the process's memory."""

import json
import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from torchtitan_ext.errors import UserError

SAFETENSORS_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
STORED_DTYPES = SAFETENSORS_DTYPES | {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class StoredTensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype | None:
        """None unless it is one of `SAFETENSORS_DTYPES`."""

    @property
    def stored_dtype(self) -> torch.dtype | None:
        """What `read` gives: also integers and 8-bit floats. None if it cannot be read."""

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        """(rows, columns), in memory of its own. All dimensions after the first count as the columns."""


def read_whole(tensor: StoredTensor) -> Tensor:
    return tensor.read(range(math.prod(tensor.shape[:1])), range(math.prod(tensor.shape[1:]))).view(tensor.shape)


class _PlainDtype:
    stored_dtype: torch.dtype | None

    @property
    def dtype(self) -> torch.dtype | None:
        return self.stored_dtype if self.stored_dtype in SAFETENSORS_DTYPES.values() else None


@dataclass(frozen=True)
class StoredMatrix(_PlainDtype):
    """One row of `stack`, seen as a matrix."""

    stack: StoredTensor
    index: int
    shape: tuple[int, ...]

    @property
    def stored_dtype(self) -> torch.dtype | None:  # type: ignore[override]
        return self.stack.stored_dtype

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        first, stop, width = min(rows), max(rows) + 1, self.shape[1]
        span = self.stack.read(range(self.index, self.index + 1), range(first * width, stop * width)).view(-1, width)
        own = span if rows == range(first, stop) else span[torch.tensor(rows) - first]
        return own[:, columns.start : columns.stop].contiguous()


def open_tensors(path: Path) -> dict[str, StoredTensor]:
    try:
        return _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickled(path)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


@dataclass(frozen=True)
class _SafeTensor(_PlainDtype):
    """Read with plain system calls: the safetensors library maps the file, whose pages then count as resident."""

    path: Path
    shape: tuple[int, ...]
    stored_dtype: torch.dtype | None
    start_byte: int

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        assert self.stored_dtype is not None
        out = torch.empty(len(rows), len(columns), dtype=self.stored_dtype)
        if not out.numel():
            return out
        width, item_bytes = math.prod(self.shape[1:]), self.stored_dtype.itemsize
        is_one_run = isinstance(rows, range) and len(columns) == width
        if len(columns) == width and not is_one_run and len(span := range(min(rows), max(rows) + 1)) <= 2 * len(rows):
            # Reordered rows, as q's and k's are: one read, and not one for each.
            return self.read(span, columns).index_select(0, torch.tensor(rows) - span.start)
        runs = out.view(torch.uint8).view(1 if is_one_run else len(rows), -1).numpy()
        with self.path.open("rb", buffering=0) as file:
            for row, run in zip(rows, runs, strict=False):
                file.seek(self.start_byte + (row * width + columns.start) * item_bytes)
                unfilled = run.data
                while unfilled:  # one call reads 2 GiB at most
                    if not (count := file.readinto(unfilled)):
                        raise UserError(f"{self.path} was cut short while it was being read. Download it again.")
                    unfilled = unfilled[count:]
        return out


def _open_safetensors(path: Path) -> dict[str, StoredTensor]:
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = file.read(header_bytes) if header_bytes <= _MAX_HEADER_BYTES else b""
    tensors: dict[str, StoredTensor] = {}
    needed_bytes = 0
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            start, stop = (8 + header_bytes + offset for offset in entry["data_offsets"])
            tensor = _SafeTensor(path, tuple(entry["shape"]), STORED_DTYPES.get(entry["dtype"]), start)
            if tensor.stored_dtype and stop - start != math.prod(tensor.shape) * tensor.stored_dtype.itemsize:
                raise ValueError(name)
            tensors[name], needed_bytes = tensor, max(needed_bytes, stop)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError(
            f"{path} is truncated, or is not a safetensors file. Download it again (in a git clone: `git lfs pull`)."
        ) from None
    if (size_bytes := path.stat().st_size) < needed_bytes:
        raise UserError(f"{path} is truncated: it has {size_bytes:,} of {needed_bytes:,} bytes. Download it again.")
    return tensors


@dataclass(frozen=True)
class _PickledTensor(_PlainDtype):
    path: Path
    name: str
    shape: tuple[int, ...]
    stored_dtype: torch.dtype | None

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        # Mapped anew for each read, so that the pages which it touched go with the mapping.
        matrix = _map_pickled(self.path)[self.name].detach().reshape(math.prod(self.shape[:1]), -1)
        return matrix[:, columns.start : columns.stop][torch.tensor(rows, dtype=torch.int64)]


def _map_pickled(path: Path) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _open_pickled(path: Path) -> dict[str, StoredTensor]:
    if not zipfile.is_zipfile(path):
        raise UserError(
            f"{path} is truncated, or was saved before torch 1.6. Download it again, or convert it: python -c "
            f"\"import transformers; transformers.AutoModelForCausalLM.from_pretrained('{path.parent}')"
            f".save_pretrained('{path.parent}')\""
        )
    try:
        return {
            name: _PickledTensor(path, name, tuple(tensor.shape), tensor.dtype)
            for name, tensor in _map_pickled(path).items()
        }
    except Exception:  # unpickling can raise anything
        raise UserError(
            f"{path} is damaged, or holds more than tensors and so cannot be loaded safely. "
            "Use a safetensors copy of the model."
        ) from None

"""Writes safetensors a chunk at a time. The library's own writer needs a whole file's tensors in memory."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from torchtitan_ext.models.hf.tensor_files import SAFETENSORS_DTYPES

Shapes = Mapping[str, tuple[int, ...]]


def size_bytes(shapes: Shapes, dtype: torch.dtype) -> int:
    return sum(map(math.prod, shapes.values())) * dtype.itemsize


def split_into_files(shapes: Shapes, dtype: torch.dtype, max_file_bytes: int) -> list[Shapes]:
    """In order. A tensor that is larger than the limit gets a file to itself."""
    files: list[dict[str, tuple[int, ...]]] = []
    for name, shape in shapes.items():
        if not files or size_bytes(files[-1] | {name: shape}, dtype) > max_file_bytes:
            files.append({})
        files[-1][name] = shape
    return list(files)


def write_safetensors(
    path: Path, shapes: Shapes, dtype: torch.dtype, chunks_of: Callable[[str], Iterable[Tensor]]
) -> None:
    """`chunks_of(name)` gives that tensor's rows from first to last, in `dtype`."""
    dtype_name = next(name for name, known in SAFETENSORS_DTYPES.items() if known == dtype)
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + math.prod(shape) * dtype.itemsize
        entries[name], offset = {"dtype": dtype_name, "shape": shape, "data_offsets": [offset, end]}, end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)  # keeps the data aligned for readers that map it
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in shapes:
            for chunk in chunks_of(name):
                file.write(chunk.contiguous().view(torch.uint8).numpy().data)

"""Reads parts of tensors from a folder of torch.distributed.checkpoint, with no process group.

`dcp.load` fills a whole state dict at once, checks nothing, and runs whatever code its pickles name.
"""

import enum
import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from torchtitan_ext.checkpoint.folder import DamagedCheckpoint
from torchtitan_ext.checkpoint.manifest import Checksums
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.torchtitan import current_key


class TensorStore:
    """The tensors of one checkpoint. Without `checksums`, each is checked against the CRC from `torch.save`."""

    def __init__(self, path: Path, checksums: Checksums | None = None) -> None:
        self._path, self._checksums = path, checksums
        self._metadata = _read_metadata(path)
        self.keys = {current_key(key): key for key in self._metadata.state_dict_metadata}  # ours -> as stored
        entries = {key: self._metadata.state_dict_metadata[stored] for key, stored in self.keys.items()}
        self._tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
        self.shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}
        self._held: dict[MetadataIndex, Tensor] = {}  # chunks that the next read will want the rest of

    def read(self, key: str, box: Box) -> Tensor:
        entry = self._tensors[key]
        overlaps = {}
        for chunk in entry.chunks:
            stored = Box(tuple(chunk.offsets), tuple(chunk.sizes))
            if (shared := _intersect(stored, box)).numel:
                overlaps[MetadataIndex(self.keys[key], chunk.offsets)] = stored, shared
        if sum(shared.numel for _, shared in overlaps.values()) != box.numel:
            raise DamagedCheckpoint(self._path, f"it lacks a part of {key}")

        self._held = {index: chunk for index, chunk in self._held.items() if index in overlaps}
        values = torch.empty(box.sizes, dtype=entry.properties.dtype, device="cpu")
        for index, (stored, shared) in overlaps.items():
            whole = self._held.pop(index) if index in self._held else self._load(index)
            values[_within(shared, box)] = whole[_within(shared, stored)]
            if _end(shared)[:1] < _end(stored)[:1]:
                self._held[index] = whole
        return values

    def read_count(self, key: str) -> int:
        """A number that is stored by itself, or 0 if there is none."""
        if key in self._tensors:
            return int(self.read(key, Box.whole(self.shapes[key])))
        return int(self._load(MetadataIndex(self.keys[key]))) if key in self.keys else 0

    def _load(self, index: MetadataIndex) -> Any:
        place = self._metadata.storage_data[index]
        name = place.relative_path
        try:
            with (self._path / name).open("rb") as file:
                file.seek(place.offset)
                content = file.read(place.length)
        except OSError as error:
            raise DamagedCheckpoint(self._path, f"{name} cannot be read ({error.strerror})") from None
        if len(content) < place.length:
            raise DamagedCheckpoint(self._path, f"{name} is truncated")
        if self._checksums:
            self._checksums.check_segment(name, place.offset, content)
        elif not _is_sound_archive(content):
            raise DamagedCheckpoint(self._path, f"{name} is corrupted where it holds {index.fqn}")
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise UserError(
                f"{index.fqn} in {self._path} is not a plain tensor. Save it again with the program that wrote it, "
                "as weights only and with float8 off."
            ) from None


def _end(box: Box) -> tuple[int, ...]:
    return tuple(part.stop for part in box.slices)


def _intersect(a: Box, b: Box) -> Box:
    starts, ends = tuple(map(max, a.offsets, b.offsets)), map(min, _end(a), _end(b))
    return Box(starts, tuple(max(0, end - start) for start, end in zip(starts, ends, strict=True)))


def _within(part: Box, whole: Box) -> tuple[slice, ...]:
    return Box(tuple(a - b for a, b in zip(part.offsets, whole.offsets, strict=True)), part.sizes).slices


def _is_sound_archive(content: bytes) -> bool:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to leave them out
            return not has_checksums or archive.testzip() is None
    except (zipfile.BadZipFile, ValueError, NotImplementedError, EOFError):
        return False


class _MetadataUnpickler(pickle.Unpickler):
    """Builds the records that metadata is made of, and nothing else."""

    _RECORDS = {
        "torch.distributed.checkpoint.metadata": {
            "Metadata",
            "MetadataIndex",
            "StorageMeta",
            "BytesStorageMetadata",
            "ChunkStorageMetadata",
            "TensorStorageMetadata",
            "TensorProperties",
            "_MEM_FORMAT_ENCODING",
        },
        "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
        "torch.serialization": {"_get_layout"},
        "torch": {"Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))},
        "collections": {"OrderedDict"},
    }

    def find_class(self, module: str, name: str) -> Any:
        if name in self._RECORDS.get(module, ()):
            return super().find_class(module, name)
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # its module differs between Pythons
            return Path
        if (module, name) == ("builtins", "getattr"):  # how early releases of Python 3.11 pickle an enum
            return lambda kind, member: enum.EnumType.__getitem__(kind, member)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which metadata has no use for")


def _read_metadata(path: Path) -> Metadata:
    try:
        with (path / ".metadata").open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
    except FileNotFoundError:
        raise DamagedCheckpoint(path, ".metadata is missing, so its save never finished") from None
    except Exception as error:  # a broken pickle can raise anything
        raise DamagedCheckpoint(path, f".metadata cannot be read ({error})") from None
    if not isinstance(metadata, Metadata):
        raise DamagedCheckpoint(path, ".metadata is not that of a distributed checkpoint")
    return metadata

"""Writes the training state through torch.distributed.checkpoint, holding one chunk of one tensor at a time."""

import io
import math
import os
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.filesystem import _StorageInfo  # private, but a part of every `.metadata` file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from torchtitan_ext.checkpoint import keys
from torchtitan_ext.checkpoint.manifest import Progress, Segment, segment_of
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.optim.state import FIELDS, TrainingState, chunk_numel

_SCALAR = Box((), ())


@dataclass(frozen=True)
class Piece:
    """A part of a stored tensor. Its values exist only once they are asked for."""

    key: str
    full_shape: tuple[int, ...]
    box: Box
    dtype: torch.dtype
    read: Callable[[], Tensor]

    @property
    def size_bytes(self) -> int:
        return self.box.numel * self.dtype.itemsize


def list_pieces(
    state: TrainingState,
    progress: Progress,
    with_frozen: bool,
    weights_only: bool = False,
    dtype: torch.dtype = torch.float32,
    added: Container[str] = (),
) -> Iterator[Piece]:
    """What this rank has to write. A parameter that was `added` is written even if it is frozen."""
    max_numel = chunk_numel(state)
    for shard in state.shards:
        if not ((shard.trainable or with_frozen or shard.name in added) and shard.is_first_replica and shard.box.numel):
            continue
        with_optimizer = shard.trainable and not weights_only
        for field in FIELDS if with_optimizer else FIELDS[:1]:
            for chunk in shard.box.row_chunks(max_numel):
                read = partial(state.read, shard, field, chunk)
                yield Piece(keys.state_key(shard.name, field), shard.full_shape, chunk, dtype, read)
        if with_optimizer and not any(shard.box.offsets):
            yield _count(keys.state_key(shard.name, "step"), state.updates_done, torch.float32)  # as Adam holds it
    if dist.get_rank() == 0:
        yield _count(keys.STEP, progress.step, torch.int64)
        yield _count(keys.TOKENS_SEEN, progress.tokens_seen, torch.int64)


def _count(key: str, value: int, dtype: torch.dtype) -> Piece:
    return Piece(key, (), _SCALAR, dtype, partial(torch.tensor, value, dtype=dtype, device="cpu"))


def snapshot(pieces: list[Piece]) -> list[Piece]:
    """The same pieces with their values as they are now, whatever happens to the state later."""
    # One block: thousands of small ones would fragment the heap, which then grows by half as much again.
    sizes = [math.ceil(piece.size_bytes / 8) for piece in pieces]
    slots = torch.empty(sum(sizes), dtype=torch.int64, device="cpu").split(sizes)
    copies = []
    for piece, slot in zip(pieces, slots, strict=True):
        values = slot.view(piece.dtype)[: piece.box.numel].view(piece.box.sizes).copy_(piece.read())
        copies.append(replace(piece, read=values.clone))
    return copies


def write_pieces(pieces: list[Piece], folder: Path, group: dist.ProcessGroup) -> dict[str, list[Segment]]:
    """Write every rank's pieces, and empty the list. Returns the checksums of this rank's file."""
    writer = _ChunkWriter(folder)
    try:
        dcp.save({}, planner=_PiecePlanner(pieces), storage_writer=writer, process_group=group)
    except dcp.CheckpointException as error:  # every rank gets it, with every rank's failure inside
        raise error.failures[min(error.failures)][0] from None
    return writer.checksums


class _PiecePlanner(dcp.DefaultSavePlanner):
    """Plans from a list of pieces instead of a state dict. Its base checks that they tile each tensor."""

    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._pieces = {MetadataIndex(piece.key, piece.box.offsets): piece for piece in pieces}
        pieces.clear()  # so that a snapshot is freed with its last piece, whoever still holds the list

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, piece in self._pieces.items():
            chunk = ChunkStorageMetadata(torch.Size(piece.box.offsets), torch.Size(piece.box.sizes))
            data = TensorWriteData(chunk, TensorProperties(piece.dtype), torch.Size(piece.full_shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        piece = self._pieces.pop(write_item.index)
        values = piece.read().to(piece.dtype)
        # Of a view, torch.save would store the whole base.
        return values.clone() if values.untyped_storage().nbytes() > values.nbytes else values


class _ChunkWriter(dcp.FileSystemWriter):
    """The stock writer's files, but each tensor is freed once written, and gets a checksum."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.checksums: dict[str, list[Segment]] = {}

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        name = f"{plan.storage_data.prefix}0.distcp"
        segments = self.checksums[name] = []
        results = []
        with Path(self.path, name).open("wb") as file:
            for item in plan.items:
                buffer = io.BytesIO()
                torch.save(planner.resolve_data(item), buffer)
                segments.append(segment_of(buffer.getbuffer()))
                results.append(WriteResult(item.index, buffer.tell(), _StorageInfo(name, file.tell(), buffer.tell())))
                file.write(buffer.getbuffer())
            file.flush()
            os.fsync(file.fileno())  # by the rank that wrote it, which may be on another machine than rank 0
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def storage_meta(self) -> Any:
        return None  # the stock record holds the folder's path, which is about to change

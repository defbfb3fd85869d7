"""A training state in plain tensors, for testing checkpoints without a model or an engine."""

import zlib
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist

from torchtitan_ext.checkpoint.checkpointer import Checkpointer, Progress, RunDescription
from torchtitan_ext.config.sections.checkpoint import CheckpointOptions
from torchtitan_ext.distributed.shard import Box, Shard
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.optim.state import FIELDS

ARGS = ModelArgs(dim=8, n_layers=1, n_heads=2, n_kv_heads=1, head_dim=4, ffn_dim=10, vocab_size=13)


def whole_tensor(name, field, shape, step):
    """What the state holds at a step: different for every name, field and step, and using all 32 bits."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {field} {step}".encode()))
    return torch.randn(shape, generator=generator)


class FakeState:
    def __init__(self, shapes=None, step=None, shards=None):
        shapes = shapes or plain_spec(ARGS).shapes
        self.shards = shards or [Shard(name, shape, Box.whole(shape), True, True) for name, shape in shapes.items()]
        self.tensors = {(shard, field): torch.zeros(shard.box.sizes) for shard in self.shards for field in FIELDS}
        self.updates_done = 0
        if step is not None:
            self.move_to(step)

    def move_to(self, step):
        """In place, as an optimizer does."""
        self.updates_done = step
        for (shard, field), tensor in self.tensors.items():
            tensor.copy_(whole_tensor(shard.name, field, shard.full_shape, step)[shard.box.slices])

    def holds(self, step, fields=FIELDS):
        return all(
            torch.equal(tensor, whole_tensor(shard.name, field, shard.full_shape, step)[shard.box.slices])
            for (shard, field), tensor in self.tensors.items()
            if field in fields and shard.trainable
        )

    def _rows(self, shard, field, chunk):
        assert chunk.sizes[1:] == shard.box.sizes[1:]
        return self.tensors[shard, field].narrow(0, chunk.offsets[0] - shard.box.offsets[0], chunk.sizes[0])

    def read(self, shard, field, chunk):
        return self._rows(shard, field, chunk).clone()

    def write(self, shard, field, chunk, values):
        self._rows(shard, field, chunk).copy_(values)


def describe(**changes):
    run = RunDescription(
        architecture=ARGS,
        config={"training.steps": 100} | changes.pop("config", {}),
        data_identity={"dataset": "builtin", "seq_len": 16},
        base_weights=None,
        save_tokenizer=lambda folder: (folder / "tokenizer.json").write_text("{}"),
    )
    return replace(run, **changes)


def checkpointer(dump_folder, run=None, **keys):
    options, run = CheckpointOptions(**{"enable": True} | keys), run or describe()
    return Checkpointer(options, dump_folder, replace(run, config=run.config | options.model_dump(by_alias=True)))


def progress_at(step):
    return Progress(step, step * 1000, {"position": step * 8})


def save_steps(dump_folder, steps, run=None, state=None, last=False, **keys):
    state = state or FakeState()
    with checkpointer(dump_folder, run, **keys) as saver:
        saver.load(state)
        for step in steps:
            state.move_to(step)
            path = saver.save(state, progress_at(step), last=last and step == steps[-1])
    return path


def resume(dump_folder, run=None, state=None, **keys):
    state = state or FakeState()
    with checkpointer(dump_folder, run, **keys) as loader:
        return state, loader.load(state)


def folders_in(dump_folder):
    return sorted(path.name for path in (dump_folder / "checkpoint").iterdir() if path.is_dir())


def flip_a_bit(path, at=None):
    content = bytearray(path.read_bytes())
    content[len(content) // 2 if at is None else at] ^= 1
    path.write_bytes(content)


@contextmanager
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()

"""Checkpoints on several ranks: other cuts of the same tensors, and failures that only one rank meets."""

import os
import resource
import shutil
import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.support.checkpoint_fakes import FakeState, flip_a_bit, folders_in, resume, save_steps
from tests.support.ranks import on_ranks
from torchtitan_ext.distributed.shard import Box, Shard
from torchtitan_ext.errors import UserError

SHAPES = {"wide": (2, 7), "tall": (601, 1000), "norm": (4,)}  # on three ranks, some shards are empty


def state_cut_by(cut):
    rank, ranks, shards = dist.get_rank(), dist.get_world_size(), []
    for index, (name, shape) in enumerate(SHAPES.items()):
        box = Box.whole(shape)
        if cut in ("rows", "columns"):
            box = box.chunk(0 if cut == "rows" else len(shape) - 1, ranks, rank)
        if cut != "stages" or index % ranks == rank:
            shards.append(Shard(name, shape, box, True, cut != "replicas" or rank == ranks - 1))
    return FakeState(shards=shards)


def pass_on(folder, first_step, cuts):
    for step, cut in enumerate(cuts, first_step):
        state, progress = resume(folder, state=state_cut_by(cut))
        assert progress.step == step and (step == 0 or state.holds(step)) and state.updates_done == step
        save_steps(folder, [step + 1], state=state, keep_latest_k=1, async_mode=("async", "disabled")[step % 2])


def test_any_cut_loads_any_other(tmp_path):
    on_ranks(3, pass_on, tmp_path, 0, ["rows", "columns", "stages", "rows"])
    on_ranks(2, pass_on, tmp_path, 4, ["columns", "replicas", "rows"])
    assert folders_in(tmp_path) == ["step-7"]


def error_of(work, *args, **kwargs):
    with pytest.raises(UserError) as error:
        work(*args, **kwargs)
    return str(error.value)


def fail_on_the_last_rank(folder):
    is_last, state = dist.get_rank() == dist.get_world_size() - 1, state_cut_by("rows")
    path = save_steps(folder, [1, 2], state=state)
    if is_last:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    errors = [error_of(save_steps, folder, [3], state=state, async_mode=mode) for mode in ("disabled", "async")]
    errors.append(error_of(resume, folder / f"disk-of-rank-{dist.get_rank()}"))
    if dist.get_rank() == 0:
        flip_a_bit(path / "__1_0.distcp")
    dist.barrier()
    return [*errors, error_of(resume, folder, state=state)]


def test_every_rank_gets_the_error_that_one_meets(tmp_path):
    first, last = on_ranks(2, fail_on_the_last_rank, tmp_path)
    causes = ["step-2 is intact", "step-2 is intact", "shared file system", "__1_0.distcp is corrupted"]
    for cause, *messages in zip(causes, first, last, strict=True):
        assert all(cause in message for message in messages)
    assert folders_in(tmp_path) == ["step-1", "step-2"]


FILL_THE_DISK = """
import sys, pathlib, pytest
from tests.support.checkpoint_fakes import *

folder = pathlib.Path(sys.argv[1])
with one_rank():
    with pytest.raises(Exception, match="step-3: No space left on device.*step-2 is intact"):
        save_steps(folder, [1, 2, 3])
    assert folders_in(folder) == ["step-1", "step-2"] and resume(folder)[0].holds(2)
"""


def test_a_disk_that_fills_up(tmp_path):
    private_mounts = ["unshare", "--map-root-user", "--mount"]
    mount = ["mount", "-t", "tmpfs", "-o", "size=300k", "tmpfs", str(tmp_path)]
    if not shutil.which("unshare") or subprocess.run([*private_mounts, *mount], capture_output=True).returncode:
        pytest.skip("needs to mount a small tmpfs")
    script = f'{" ".join(mount)} && exec "$@"'
    command = [*private_mounts, "sh", "-c", script, "sh", sys.executable, "-c", FILL_THE_DISK, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})

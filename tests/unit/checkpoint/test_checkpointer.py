"""Saving and loading on one rank, with a state of plain tensors."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support import FIXTURES
from tests.support.checkpoint_fakes import (
    ARGS,
    FakeState,
    checkpointer,
    describe,
    flip_a_bit,
    folders_in,
    one_rank,
    progress_at,
    resume,
    save_steps,
    whole_tensor,
)
from torchtitan_ext.checkpoint import checkpointer as checkpointer_module
from torchtitan_ext.checkpoint.folder import hold_folder, newest_checkpoint
from torchtitan_ext.checkpoint.manifest import Progress
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.distributed.shard import Box, Shard
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine import host
from torchtitan_ext.models.families import plain_spec

FORMAT_1 = FIXTURES / "checkpoint_format_1"


@pytest.fixture(autouse=True, scope="module")
def process_group():
    with one_rank():
        yield


def test_a_run_resumes_from_its_newest_step(tmp_path):
    save_steps(tmp_path, [2, 9, 10])
    state, progress = resume(tmp_path)
    assert state.holds(10) and state.updates_done == 10
    assert progress == progress_at(10)
    assert folders_in(tmp_path) == ["step-10", "step-2", "step-9"]


def test_nothing_happens_when_checkpoints_are_off(tmp_path):
    assert save_steps(tmp_path, [1], enable=False) is None
    assert not list(tmp_path.iterdir())
    save_steps(tmp_path, [1])
    assert resume(tmp_path, enable=False)[1] == Progress()


def test_load_only_changes_nothing_and_needs_no_lock(tmp_path):
    save_steps(tmp_path, [1, 2])
    with checkpointer(tmp_path), checkpointer(tmp_path, load_only=True, load_step=1, interval=1) as loader:
        assert loader.load(state := FakeState()).step == 1
        assert not loader.is_due(3) and loader.save(state, progress_at(3)) is None
    assert folders_in(tmp_path) == ["step-1", "step-2"]


def test_a_step_is_saved_once(tmp_path):
    with checkpointer(tmp_path, async_mode="async") as saver:
        saver.save(FakeState(step=3), progress_at(3))
        assert saver.save(FakeState(step=4), progress_at(3), last=True) == tmp_path / "checkpoint/step-3"
    save_steps(tmp_path, [3], last=True)
    assert resume(tmp_path)[0].holds(3)


def test_intervals(tmp_path, monkeypatch):
    with checkpointer(tmp_path, interval=4, enable_first_step_checkpoint=True) as saver:
        assert [step for step in range(1, 10) if saver.is_due(step)] == [1, 4, 8]
    with checkpointer(tmp_path, interval=60, interval_type="seconds") as saver:
        assert not saver.is_due(60)
        later = time.monotonic() + 61
        monkeypatch.setattr(time, "monotonic", lambda: later)
        assert saver.is_due(7)
        saver.save(FakeState(), progress_at(7))
        assert not saver.is_due(8)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_stock_tools_read_it_under_torchtitans_names(tmp_path):
    shapes = {"tok_embeddings.weight": (3000, 500), "norm.weight": (8,)}  # the first is stored in several chunks
    path = save_steps(tmp_path, [5], state=FakeState(shapes))
    dcp_to_torch_save(path, tmp_path / "all.pt")
    expected = {"train_state.step": torch.tensor(5), "train_state.ntokens_seen": torch.tensor(5000)}
    for name, shape in shapes.items():
        expected[name] = whole_tensor(name, "weight", shape, 5)
        expected[f"optimizer.state.{name}.step"] = torch.tensor(5.0)
        expected |= {f"optimizer.state.{name}.{f}": whole_tensor(name, f, shape, 5) for f in ("exp_avg", "exp_avg_sq")}
    torch.testing.assert_close(torch.load(tmp_path / "all.pt"), expected, rtol=0, atol=0)

    nested = {"norm.weight": torch.empty(8), "train_state": {"step": torch.tensor(0)}}
    dcp.load(nested, checkpoint_id=path)
    assert torch.equal(nested["norm.weight"], expected["norm.weight"]) and nested["train_state"]["step"] == 5


def test_any_box_can_be_read(tmp_path):
    shape = (3000, 800)
    saved = SavedCheckpoint(save_steps(tmp_path, [1], state=FakeState({"w": shape})))
    assert saved.shapes == {"w": shape} and saved.manifest.step == 1
    whole, rng = whole_tensor("w", "weight", shape, 1), random.Random(0)
    for _ in range(20):
        offsets = tuple(rng.randrange(size) for size in shape)
        box = Box(offsets, tuple(rng.randint(0, size - start) for size, start in zip(shape, offsets, strict=True)))
        assert torch.equal(saved.read("w", box), whole[box.slices])


@pytest.mark.parametrize("lora, saved", [(True, ["adapter"]), (False, ["base", "adapter"])])
def test_only_loras_frozen_weights_are_left_out(tmp_path, lora, saved):
    shards = [Shard(name, (4,), Box.whole((4,)), name == "adapter", True) for name in ("base", "adapter")]
    path = save_steps(tmp_path, [1], describe(config={"lora.enable": lora}), FakeState(shards=shards))
    assert list(SavedCheckpoint(path).shapes) == saved


def test_newest_checkpoint_takes_any_of_the_three_folders(tmp_path):
    newest = save_steps(tmp_path / "run", [9, 10], folder=str(tmp_path / "elsewhere"))
    (tmp_path / "run").mkdir()
    with pytest.raises(UserError, match=r"no checkpoint in .*checkpoint\.enable"):
        newest_checkpoint(tmp_path / "run")
    (tmp_path / "run/config.json").write_text(json.dumps({"checkpoint.folder": str(tmp_path / "elsewhere")}))
    assert {newest_checkpoint(path) for path in (tmp_path / "run", newest.parent, newest)} == {newest}
    assert newest_checkpoint(tmp_path / "run", 9).name == "step-9"
    with pytest.raises(UserError, match="It has: 9, 10"):
        newest_checkpoint(tmp_path / "run", 3)


# Pruning


def test_pruning_keeps_the_newest_and_all_that_is_not_ours(tmp_path):
    folder = save_steps(tmp_path, [0, 3, 4, 5]).parent
    (folder / "step-1").mkdir()  # another program's
    shutil.copytree(folder / "step-3", folder / "step-2")  # a copy under another number
    shutil.copytree(folder / "step-3", folder / "step-3-best")
    (folder / "step-4/notes.txt").write_text("keep")
    save_steps(tmp_path, [6, 7, 8], keep_latest_k=2)
    assert folders_in(tmp_path) == ["step-0", "step-1", "step-2", "step-3-best", "step-4", "step-7", "step-8"]


def test_a_weights_only_last_save_never_displaces_a_resumable_one(tmp_path):
    last = save_steps(
        tmp_path, [1, 2, 3], last=True, keep_latest_k=1, last_save_model_only=True, export_dtype="float16"
    )
    assert folders_in(tmp_path) == ["step-2", "step-3"]
    saved = SavedCheckpoint(last)
    assert not saved.has_optimizer
    expected = whole_tensor("norm.weight", "weight", (8,), 3).half()
    torch.testing.assert_close(saved.read("norm.weight", Box.whole((8,))), expected, rtol=0, atol=0)


def test_everything_is_synced_before_the_rename_and_pruned_after_it(tmp_path, monkeypatch):
    old, synced, fsync = save_steps(tmp_path, [1]), {}, os.fsync
    new = old.with_name("step-2")

    def record(descriptor):
        synced[os.fstat(descriptor).st_ino] = new.exists(), old.exists()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    save_steps(tmp_path, [2], keep_latest_k=1)
    assert {synced[path.stat().st_ino] for path in [new, *new.rglob("*")]} == {(False, True)}
    assert synced[new.parent.stat().st_ino] == (True, True)
    assert not old.exists()


def test_only_our_half_written_folders_are_cleared(tmp_path):
    folder = save_steps(tmp_path, [1]).parent
    shutil.copytree(folder / "step-1", folder / ".unfinished-step-2")
    (folder / ".unfinished-thoughts").mkdir()
    assert resume(tmp_path)[1].step == 1
    assert folders_in(tmp_path) == [".unfinished-thoughts", "step-1"]


# Damage


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [truncate, flip_a_bit, Path.unlink])
@pytest.mark.parametrize(
    "name", ["__0_0.distcp", ".metadata", "manifest.json", "checksums.json", "tokenizer/tokenizer.json"]
)
def test_damage_is_named_with_the_way_back(tmp_path, name, damage):
    damage(save_steps(tmp_path, [4, 8]) / name)
    with pytest.raises(UserError, match=r"step-8 is damaged: .*--checkpoint\.load_step 4") as error:
        resume(tmp_path)
    assert name in str(error.value) or name == "checksums.json"  # a wrong checksum is blamed on its file
    assert resume(tmp_path, load_step=4)[0].holds(4)


def test_no_flipped_bit_is_loaded(tmp_path):
    path, rng = save_steps(tmp_path, [1]), random.Random(0)
    for file in (path / "__0_0.distcp", path / "manifest.json"):
        size = file.stat().st_size
        for at in [0, size - 1, *rng.sample(range(size), 25)]:
            flip_a_bit(file, at)
            with pytest.raises(UserError, match=r"is damaged.*no earlier one"):
                resume(tmp_path)
            flip_a_bit(file, at)


def test_a_newer_format_is_refused(tmp_path):
    (save_steps(tmp_path, [1]) / "manifest.json").write_text('{"format_version": 4, "all": "else is different"}')
    with pytest.raises(UserError, match=r"format version 4, which is newer.*Upgrade"):
        resume(tmp_path)


def test_format_1_still_opens(tmp_path):
    """The fixture is never made again: a release that cannot open it strands its users' runs."""
    saved = SavedCheckpoint(FORMAT_1 / "step-7")
    saved.verify()
    assert (saved.manifest.format_version, saved.shapes) == (1, plain_spec(ARGS).shapes)
    state, progress = resume(tmp_path, folder=str(FORMAT_1), load_only=True)
    assert (progress, state.updates_done) == (progress_at(7), 6)
    for number, tensor in enumerate(state.tensors.values()):
        assert torch.equal(tensor.flatten(), number + torch.arange(tensor.numel()) / 1024)


# The disk and the lock


@pytest.mark.parametrize("async_mode", ["disabled", "async"])
def test_a_save_that_runs_out_of_room_leaves_the_last_one_whole(tmp_path, async_mode):
    save_steps(tmp_path, [1])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r"Could not save step-2: .*Free some disk space.*step-1 is intact"):
            save_steps(tmp_path, [2], keep_latest_k=1, async_mode=async_mode)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert folders_in(tmp_path) == ["step-1"]
    assert resume(tmp_path)[0].holds(1)


def test_too_little_room_is_found_at_the_start(tmp_path, caplog):
    def state_of(size_bytes):
        state, shape = FakeState(), (1, size_bytes // 12)
        state.shards = [Shard("w", shape, Box.whole(shape), True, True)]
        return state

    free = shutil.disk_usage(tmp_path).free
    with checkpointer(tmp_path, interval=10) as saver:
        with pytest.raises(UserError, match=r"A checkpoint takes .* free. Free some disk space"):
            saver.check_space(state_of(2 * free))
        saver.check_space(state_of(int(free / 3.5)))
        assert "full after 3 more" in caplog.text
    caplog.clear()
    with checkpointer(tmp_path, interval=10, keep_latest_k=2) as saver:
        saver.check_space(state_of(int(free / 3.5)))
    assert not caplog.text


def test_an_unusable_folder_is_found_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"Cannot write to .*file/checkpoint"):
        resume(tmp_path / "file")


def test_two_runs_cannot_share_a_checkpoint_folder(tmp_path):
    shared = str(tmp_path / "shared")
    with checkpointer(tmp_path / "a", folder=shared), pytest.raises(UserError, match=f"process {os.getpid()} on"):
        resume(tmp_path / "b", folder=shared)
    with hold_folder(tmp_path):
        assert save_steps(tmp_path, [1], folder=".") == tmp_path / "step-1"


def test_a_killed_run_frees_its_folder(tmp_path):
    script = (
        "import sys, pathlib; from torchtitan_ext.checkpoint.folder import hold_folder\n"
        "with hold_folder(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=-1, stdout=-1) as other:
        other.stdout.readline()
        with pytest.raises(UserError, match=f"Another run .process {other.pid}"), hold_folder(tmp_path):
            pass
        other.send_signal(signal.SIGKILL)
    with hold_folder(tmp_path):
        assert str(os.getpid()) in (tmp_path / ".lock").read_text()


# Async


@pytest.fixture
def disk_is_ready(monkeypatch):
    """No tensor is written until this event is set."""
    ready, write = threading.Event(), checkpointer_module.write_pieces
    monkeypatch.setattr(checkpointer_module, "write_pieces", lambda *args: ready.wait(30) and write(*args))
    return ready


@pytest.mark.parametrize("async_mode", ["async", "async_with_pinned_mem"])
def test_an_async_save_holds_its_own_step_though_training_goes_on(tmp_path, disk_is_ready, async_mode):
    state, progress = FakeState(step=1), progress_at(1)
    with checkpointer(tmp_path, async_mode=async_mode) as saver:
        path = saver.save(state, progress)
        state.move_to(2)
        progress.data_state["position"] += 8
        assert not path.exists()
        disk_is_ready.set()
    state, progress = resume(tmp_path)
    assert state.holds(1) and state.updates_done == 1 and progress == progress_at(1)


def test_an_async_save_outlives_an_error_in_training(tmp_path, disk_is_ready):
    with pytest.raises(ZeroDivisionError), checkpointer(tmp_path, async_mode="async") as saver:
        saver.save(FakeState(step=1), progress_at(1))
        threading.Timer(0.1, disk_is_ready.set).start()
        raise ZeroDivisionError
    assert folders_in(tmp_path) == ["step-1"]


def test_a_snapshot_that_does_not_fit_is_not_taken(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 12 * plain_spec(ARGS).numel)
    with checkpointer(tmp_path, describe(), async_mode="async") as saver:
        assert all(saver.save(FakeState(), progress_at(step)).exists() for step in (1, 2))
    assert caplog.text.count("Training waits for each save") == 1

"""The best step through a resume, and what `--best` says when there is none."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support.ranks import on_ranks
from tests.support.runs import logged, run
from tests.support.training import FP32
from torchtitan_ext.checkpoint.best import best_step
from torchtitan_ext.checkpoint.folder import list_steps
from torchtitan_ext.errors import UserError

TEXTS = {"train": "abcdefgh" * 100, "more": "abcdefgh" * 90, "held": "acegbdfh" * 20, "unlike": "zyxwvuts" * 20}
VALUES = FP32 | {"training.dataset": "text", "training.dataset_path": "train.txt", "training.global_batch_size": 2}
VALUES |= {"validation.enable": True, "validation.freq": 2, "validation.dataset_path": "held.txt", "optimizer.lr": 1e-2}
VALUES |= {"training.steps": 12, "lr_scheduler.min_lr_factor": 1.0, "model.n_layers": 1}
VALUES |= {"checkpoint.keep_best": True, "checkpoint.keep_latest_k": 1}
RESUMES = {
    "spelled otherwise": {"validation.dataset_path": "./held.txt"},
    "moved": {"validation.dataset_path": "copy.txt"},
    "new training data": {"training.dataset_path": "more.txt", "checkpoint.exclude_from_loading": ["dataloader"]},
}


def _run_all(folder):
    os.chdir(folder)
    for name, text in (TEXTS | {"copy": TEXTS["held"]}).items():
        Path(f"{name}.txt").write_text(text)
    run(Path("first"), VALUES)
    for name, changes in RESUMES.items():
        run(shutil.copytree("first", Path(name)), VALUES | {"training.steps": 14} | changes)

    run(Path("turned on"), VALUES | {"checkpoint.keep_best": False})
    run(Path("turned on"), VALUES | {"training.steps": 14})
    every_step = VALUES | {"checkpoint.interval": 3, "checkpoint.keep_latest_k": 0, "optimizer.lr": 1e-4}
    run(Path("gone back"), every_step, stop_after=4)
    run(Path("gone back"), every_step | {"checkpoint.load_step": 3, "validation.freq": 100}, stop_after=1)

    Path("held.txt").write_text(TEXTS["unlike"])
    shutil.copytree("first", "other contents")
    for steps in (14, 16):
        run(Path("other contents"), VALUES | {"training.steps": steps})


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("best")
    on_ranks(1, _run_all, folder)
    assert best_step(folder / "first") < 12, "the same letters help at first, and their order then hurts"
    return folder


@pytest.mark.parametrize("name", RESUMES)
def test_the_same_held_out_text_keeps_its_best_step(runs, name):
    best = best_step(runs / "first")
    assert best_step(runs / name) == best and list(list_steps(runs / name / "checkpoint")) == [best, 14]


def test_other_contents_are_counted_afresh_and_the_earlier_best_stays(runs):
    folder = runs / "other contents"
    assert logged(folder, "step")[-1] == 16 and best_step(folder) in (14, 16)
    assert set(list_steps(folder / "checkpoint")) == {best_step(runs / "first"), best_step(folder), 16}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("turned on", "came before checkpoint.keep_best was turned on"),
        ("gone back", "Step 2, .* was deleted.*load_step"),
    ],
)
def test_a_missing_best_step_is_explained(runs, name, cause):
    with pytest.raises(UserError, match=f"{cause}.*Choose one with --step"):
        best_step(runs / name)

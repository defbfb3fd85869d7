"""The scripts in examples/, on a tiny model."""

import importlib.util
import json
import math
import multiprocessing
import runpy
import subprocess
import sys

import pytest
from safetensors.torch import load_file

from tests.support import REPOSITORY
from tests.support.hf_models import save_llama
from tests.support.training import relative_error


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("model"))


def run(script, model, output, *flags):
    command = [sys.executable, REPOSITORY / "examples" / script, "--model", model, "--output", output, *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_plain_loop_learns_and_saves(model, tmp_path):
    losses = [float(line.split()[3][:-1]) for line in run("plain_loop.py", model, tmp_path).splitlines()]
    assert len(losses) == 10 and sum(losses[5:]) < sum(losses[:5])
    assert 1e-4 < relative_error(*(load_file(folder / "model.safetensors") for folder in (tmp_path, model))) < 1e-2


def test_the_trainer_learns_and_resumes_exactly(model, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    run("transformers_trainer.py", model, whole)
    run("transformers_trainer.py", model, resumed, "--resume", whole / "checkpoint-5")
    log = json.loads((whole / "checkpoint-10" / "trainer_state.json").read_text())["log_history"]
    assert log[-1]["loss"] < log[0]["loss"] and min(line["grad_norm"] for line in log) > 0
    assert relative_error(*(load_file(folder / "model.safetensors") for folder in (whole, resumed))) == 0


def _run_trl(model, folder):
    for method in ("sft", "dpo", "grpo"):
        for flags in ([], ["--lora"]):
            output = folder / "".join([method, *flags])
            sys.argv = ["", method, *flags, "--model", str(model), "--output", str(output), "--steps", "4"]
            runpy.run_path(str(REPOSITORY / "examples" / "trl_trainers.py"))


@pytest.mark.skipif(importlib.util.find_spec("trl") is None, reason="TRL is no dependency; install it to run this")
def test_trls_trainers_train_in_full_and_with_lora(model, tmp_path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # one process, so that TRL is imported once
        pool.apply(_run_trl, (model, tmp_path))
    for method in ("sft", "dpo", "grpo"):
        assert relative_error(*(load_file(each / "model.safetensors") for each in (tmp_path / method, model))) > 0
        adapter = load_file(tmp_path / f"{method}--lora" / "adapter_model.safetensors")
        assert all(values.any() and values.isfinite().all() for values in adapter.values())  # half start at zero
    for name in ("dpo", "dpo--lora"):
        first, *_, last, _ = json.loads((tmp_path / name / "trainer_state.json").read_text())["log_history"]
        assert last["loss"] < first["loss"] == pytest.approx(math.log(2), abs=1e-3)

"""Mixes, preferences and early stopping through a resume; the best step; and samples."""

import json
import logging

import pytest
import torch

from tests.support.adapters import SIZES
from tests.support.hf_models import load_llama, save_llama
from tests.support.preferences import preference_data
from tests.support.ranks import on_ranks
from tests.support.runs import STEPS, final_state, logged, run
from tests.support.settings import pipeline, tensor
from tests.support.training import FP32, OFFLOAD, relative_error, tiny_trainer
from torchtitan_ext.checkpoint.folder import newest_checkpoint
from torchtitan_ext.cli import main
from torchtitan_ext.errors import UserError
from torchtitan_ext.export import export_checkpoint
from torchtitan_ext.training.executor import Executor

HELD_OUT = {"validation.enable": True, "validation.freq": 1, "validation.split_ratio": 0.25}


def mix(folder):
    rows = [{"prompt": f"{n} + {n}?", "completion": str(2 * n) * (n % 3 + 1)} for n in range(40)]
    (folder / "sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "digits.txt").write_text("".join(map(str, range(3000))))
    parts = [
        {"dataset": "sft", "path": str(folder / "sums.jsonl"), "weight": 2, "name": "sums"},
        {"dataset": "text", "path": str(folder / "digits.txt"), "name": "digits"},
    ]
    return {"data.mix": parts, "training.seq_len": 64, "validation.freq": 3}


def preferences(folder):
    return preference_data(folder, count=24) | {"training.seq_len": 256, "validation.freq": 3, "optimizer.lr": 1e-4}


def _run_without_a_reference_pass(folder, values, **more):
    Executor.log_probs = None
    run(folder, values, **more)


def _run_whole_and_begin(folder, values):
    run(folder / "unbroken", values)
    run(folder / "same", values, stop_after=2)
    run(folder / "other", values, stop_after=2)
    _run_without_a_reference_pass(folder / "same", values)


@pytest.mark.parametrize(
    ("data", "figures"),
    [(mix, ["val_loss/sums", "val_loss/digits"]), (preferences, ["margin", "val_margin", "val_accuracy"])],
)
def test_it_resumes_exactly_and_on_other_ranks(tmp_path, data, figures):
    values = FP32 | OFFLOAD | HELD_OUT | data(tmp_path) | {"training.global_batch_size": 6, "model.n_layers": 1}
    on_ranks(1, _run_whole_and_begin, tmp_path, values)
    on_ranks(3, _run_without_a_reference_pass, tmp_path / "other", values)
    unbroken, same, other = (tmp_path / name for name in ("unbroken", "same", "other"))
    torch.testing.assert_close(final_state(same), final_state(unbroken), rtol=0, atol=0)
    assert relative_error(logged(other, "loss"), logged(unbroken, "loss")) < 1e-5
    ours, theirs = (json.loads((each / "metrics.jsonl").read_text().splitlines()[-1]) for each in (other, unbroken))
    assert [ours[name] for name in figures] == pytest.approx([theirs[name] for name in figures], rel=1e-4)


def test_new_pairs_are_refused_once_the_reference_is_gone(tmp_path):
    on_ranks(1, run, tmp_path, preferences(tmp_path), stop_after=1)
    more = preferences(tmp_path) | preference_data(tmp_path, count=30) | {"training.seq_len": 256}
    with pytest.raises(UserError, match="pairs that it did not have when this run began"):
        on_ranks(1, run, tmp_path, more | {"checkpoint.exclude_from_loading": ["dataloader"]})


def test_early_stopping_resumes_and_the_best_step_outlives_pruning(tmp_path):
    (tmp_path / "train.txt").write_text("abcdefgh" * 400)
    (tmp_path / "other.txt").write_text("acegbdfh" * 40)  # the same letters help at first, and their order then hurts
    values = FP32 | {"training.dataset": "text", "training.dataset_path": str(tmp_path / "train.txt")}
    values |= {"validation.enable": True, "validation.freq": 1, "validation.dataset_path": str(tmp_path / "other.txt")}
    values |= {"training.steps": 40, "optimizer.lr": 1e-2, "validation.early_stopping_patience": 3}
    values |= {"checkpoint.keep_best": True, "checkpoint.interval": 1, "checkpoint.keep_latest_k": 2}
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    on_ranks(1, run, unbroken, values)
    losses = logged(unbroken, "val_loss")
    best = losses.index(min(losses)) + 1
    assert 1 < best == len(losses) - 3

    on_ranks(2, run, broken, values, stop_after=best + 2)
    for _ in range(2):  # the second finds the run over
        on_ranks(1, run, broken, values)
    assert logged(broken, "val_loss") == pytest.approx(losses, rel=1e-4)
    for folder in (broken, unbroken):
        assert {path.name for path in folder.glob("checkpoint/step-*")} == {f"step-{best + n}" for n in (0, 2, 3)}

    for name, flags in {"best": ["--best"], "named": ["--step", str(best)]}.items():
        assert main(["export", str(broken), "--output", str(tmp_path / name), *flags]) == 0
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("best", "named")}) == 1


def _samples(runs):
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("torchtitan_ext.training.samples")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    for values in runs:
        with tiny_trainer(values) as trainer:
            trainer.loop()
    return lines


def test_samples_are_transformers_greedy_answers(tmp_path):
    from transformers import AutoTokenizer

    prompts = ["The target", "An object is bound to"]
    values = SIZES | FP32 | {"model.pretrained": str(save_llama(tmp_path / "base")), "training.steps": 1}
    values |= {"validation.sample_prompts": prompts, "validation.sample_tokens": 7, "training.global_batch_size": STEPS}
    values |= {"training.local_batch_size": 3}
    saving = {"checkpoint.enable": True, "job.dump_folder": str(tmp_path / "run")}
    layouts = [OFFLOAD | saving, tensor(2) | {"model.n_layers": None}, pipeline("1F1B", parts=3)]
    lines = on_ranks(2, _samples, [values | layout for layout in layouts])[0]

    export_checkpoint(newest_checkpoint(tmp_path / "run"), tmp_path / "out")
    tokenizer, model, expected = AutoTokenizer.from_pretrained(tmp_path / "out"), load_llama(tmp_path / "out"), []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        answer = tokenizer.decode(model.generate(ids, max_new_tokens=7, do_sample=False)[0, ids.shape[1] :])
        expected.append(f"Sample at step 1: {prompt!r} -> {answer!r}")
    assert lines == expected * len(layouts)

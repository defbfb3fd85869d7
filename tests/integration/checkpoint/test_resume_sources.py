"""A resumed run keeps the base model and the reading of its data that it began with."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support import FIXTURES
from tests.support.adapters import SIZES
from tests.support.data_fixtures import make_tokenizer, write_rows
from tests.support.hf_models import save_llama
from tests.support.ranks import on_ranks
from tests.support.runs import logged, run
from tests.support.training import FP32
from torchtitan_ext.errors import UserError

FORMAT_1_RUNS = FIXTURES / "format_1_runs"
SMALLEST = FP32 | {"model.dim": 4, "model.n_layers": 1, "model.n_heads": 1, "model.n_kv_heads": 1, "model.ffn_dim": 4}
SMALLEST |= {"model.vocab_size": None, "model.tie_embeddings": True, "training.seq_len": 96, "optimizer.lr": 0.05}
SMALLEST |= {"training.global_batch_size": 2, "model.tokenizer_path": "tokenizer", "training.dataset_path": "data"}
SPACED = "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %} {{ m.reasoning }}{% endif %}"
SPACED += "{{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
FORMAT_1_VALUES = {
    "sft": SMALLEST | {"model.vocab_size": 258, "training.dataset": "sft", "data.chat_template": SPACED},
    "text": SMALLEST | {"model.vocab_size": 258, "training.dataset": "text", "data.shuffle": True},
}


def write_what_is_now_read_otherwise(kind):
    """Into the current folder. The fixtures were trained on exactly this, so it must never change."""
    make_tokenizer("bytes").save_pretrained(Path("tokenizer"))
    names = make_tokenizer("bytes").named_tokens | {"pad_token": "<only_in_the_settings>"}
    Path("tokenizer/tokenizer_config.json").write_text(json.dumps(names))
    wrong = {"role": "assistant", "content": "no", "train": False, "reasoning": "hm"}
    parts = {"role": "user", "content": [{"type": "text", "value": "v"}, {"type": "text", "text": "t"}]}
    rows = [
        {"messages": [parts, wrong, {"role": "user", "content": "again"}, {"role": "assistant", "content": "yes"}]},
        {"instruction": "next", "output": "b", "history": [["first", "a"]], "images": ["a.png"], "label": False},
    ]
    Path("data").mkdir()
    for name, times in (("train.jsonl", 3), ("test.jsonl", 2), ("more.jsonl.zst", 1)):
        write_rows(Path("data", name), rows * times if kind == "sft" else [{"text": f"{name} " * 20}] * times)
    Path("data/cells.csv").write_text("prompt,completion,text,\nWhich?,This,one, too\n")


def _resume_in(folder, kind, more):
    os.chdir(folder)
    if not Path("data").exists():
        write_what_is_now_read_otherwise(kind)
    run(Path("out"), FORMAT_1_VALUES[kind] | more, stop_after=2)


@pytest.mark.parametrize("kind", FORMAT_1_VALUES)
def test_a_run_of_format_1_goes_on_with_the_same_tokens_in_the_same_order(tmp_path, kind):
    """The fixtures are from commit 09c6894: a run that was stopped after two steps, and the losses of a whole one."""
    shutil.copytree(FORMAT_1_RUNS / kind, tmp_path / "out/checkpoint/step-2")
    with pytest.raises(UserError):
        on_ranks(1, _resume_in, tmp_path, kind, {"data.reader_version": 2})
    for _ in range(2):  # the second resumes a checkpoint of format 2
        on_ranks(1, _resume_in, tmp_path, kind, {})
    expected = json.loads((FORMAT_1_RUNS / "losses.json").read_text())[kind]
    assert logged(tmp_path / "out", "loss") == pytest.approx(expected[2:], rel=1e-5)


def _resume_with_each(folder, legs):
    outcomes = []
    for base, before in legs:
        if before:
            before[0](*before[1:])
        try:
            outcomes.append(run(folder / "out", SIZES | {"model.pretrained": str(folder / base)}, stop_after=1))
        except UserError as error:
            outcomes.append("other base weights" in str(error) or str(error))
    return outcomes


def test_a_full_run_refuses_another_base_and_needs_none(tmp_path):
    first, other = save_llama(tmp_path / "first"), save_llama(tmp_path / "other", seed=1)
    legs = [
        ("first", None),
        ("other", None),
        ("moved", (shutil.move, first, tmp_path / "moved")),
        ("moved", (shutil.rmtree, tmp_path / "moved")),
        ("moved", (shutil.copytree, other, tmp_path / "moved")),
    ]
    assert on_ranks(1, _resume_with_each, tmp_path, legs) == [[None, True, None, None, True]]
    assert logged(tmp_path / "out", "step") == [1, 2, 3]

"""A resumed run keeps the base model and the reading of its data that it began with."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from tests.support import FIXTURES
from tests.support.adapters import SIZES
from tests.support.data_fixtures import make_tokenizer, write_rows
from tests.support.hf_models import save_llama
from tests.support.ranks import on_ranks
from tests.support.runs import logged, run
from tests.support.training import FP32
from torchtitan_ext.checkpoint.best import best_step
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
    for _ in range(2):  # the second resumes a checkpoint of the present format
        on_ranks(1, _resume_in, tmp_path, kind, {})
    expected = json.loads((FORMAT_1_RUNS / "losses.json").read_text())[kind]
    assert logged(tmp_path / "out", "loss") == pytest.approx(expected[2:], rel=1e-5)


FORMAT_2_RUNS = FIXTURES / "format_2_runs"
TOOLS_LAST = "{% for m in messages %}{{ tools | tojson if tools and loop.revindex < 3 else '' }}{{ m.role[0] }}:"
TOOLS_LAST += "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
TOOLS_LAST += "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
_FORMAT_2 = SMALLEST | {"model.vocab_size": 258, "model.tokenizer_path": None, "training.seq_len": 256}
_FORMAT_2 |= {"training.dataset_path": "rows.parquet", "data.packing": False}
FORMAT_2_VALUES = {
    "sft": _FORMAT_2
    | {"training.dataset": "sft", "data.chat_template": TOOLS_LAST, "checkpoint.keep_best": True}
    | {"validation.enable": True, "validation.freq": 2, "validation.dataset_path": "held_out.jsonl"},
    "dpo": _FORMAT_2 | {"training.dataset": "preference", "lora.enable": True, "lora.init_adapter": "adapter"},
}


def write_what_format_2_read_otherwise(kind):
    """Into the current folder. The fixtures were trained on exactly this, so it must never change."""

    def chat(*turns):
        return [{"role": role, "content": content} for role, content in turns]

    def agent(name, **arguments):
        call = ("tool_call", json.dumps({"name": name, "arguments": arguments}))
        turns = chat(("user", "Go"), ("assistant", "Wait"), call, ("tool", "ok"), ("assistant", "Done"))
        return {"messages": turns, "tools": [{"name": name, "parameters": dict.fromkeys(arguments, "int")}]}

    rows = {
        "sft": [agent("f", x=1), agent("g", y=2), {"messages": chat(("user", "Hi"), ("assistant", "Ho"))}],
        "dpo": [{"question": f"{n}?", "chosen": "yes" * n, "rejected": "no"} for n in range(1, 4)],
    }
    pd.DataFrame(rows[kind]).to_parquet("rows.parquet")
    write_rows(Path("held_out.jsonl"), rows["sft"][:1])
    Path("adapter").mkdir()
    Path("adapter/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 8}')
    Path("adapter/chat_template.jinja").write_text(TOOLS_LAST)
    layer, values = "base_model.model.model.layers.0.mlp.down_proj", torch.arange(8.0) - 3
    matrices = {f"{layer}.lora_A.weight": values.view(2, 4), f"{layer}.lora_B.weight": values.flip(0).view(4, 2)}
    save_file(matrices, "adapter/adapter_model.safetensors")


def _resume_format_2(folder, kind, legs):
    os.chdir(folder)
    write_what_format_2_read_otherwise(kind)
    refusals = []
    for more in legs:
        try:
            run(Path("out"), FORMAT_2_VALUES[kind] | more, stop_after=2)
        except UserError as error:
            refusals.append(str(error))
    return refusals


@pytest.mark.parametrize(
    ("kind", "change", "refusal"),
    [
        ("sft", {"data.reader_version": 3}, "other data"),
        ("dpo", {"dpo.reference": "start"}, 'began with dpo.reference = "base"'),
    ],
)
def test_a_run_of_format_2_goes_on_with_the_same_tokens_and_reference(tmp_path, kind, change, refusal):
    """The fixtures are from commit 6fd6a03: a run that was stopped after two steps, and the losses of a whole one."""
    shutil.copytree(FORMAT_2_RUNS / kind, tmp_path / "out/checkpoint/step-2")
    # The last two resume a checkpoint of the present format.
    (refusals,) = on_ranks(1, _resume_format_2, tmp_path, kind, [change, {}, change, {}])
    assert [refusal in each for each in refusals] == [True, True]
    expected = json.loads((FORMAT_2_RUNS / "losses.json").read_text())[kind]
    assert logged(tmp_path / "out", "loss") == pytest.approx(expected[2:], rel=1e-5)


@pytest.mark.parametrize(("path", "is_same"), [("./held_out.jsonl", True), ("rows.parquet", False)])
def test_the_best_loss_of_format_2_goes_by_the_held_out_files_path(tmp_path, path, is_same):
    shutil.copytree(FORMAT_2_RUNS / "sft", tmp_path / "out/checkpoint/step-2")
    worse = {"validation.dataset_path": path, "checkpoint.keep_latest_k": 1, "optimizer.lr": 5.0}
    on_ranks(1, _resume_format_2, tmp_path, "sft", [worse])
    assert best_step(tmp_path / "out") == (2 if is_same else 4) and (tmp_path / "out/checkpoint/step-2").exists()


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

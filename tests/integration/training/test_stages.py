"""What a stage was trained with reaches the next: tuning, DPO from that adapter, export, and generation with tools."""

import json
import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

from tests.support.adapters import SIZES
from tests.support.data_fixtures import write_rows
from tests.support.hf_models import CHAT_TEMPLATE, TOKENIZER_SIZE, load_llama, save_llama
from tests.support.preferences import tuned_by_the_paper
from tests.support.ranks import on_ranks
from tests.support.runs import RUN, logged, run
from tests.support.training import FP32, tiny_config, tiny_trainer
from torchtitan_ext.cli import main
from torchtitan_ext.errors import UserError
from torchtitan_ext.training.inheritance import new_token_ids
from torchtitan_ext.training.live_model import LiveModel

# Unlike the base's, it shows tools, reads a variable, and ends a turn with a new token.
TEMPLATE = (
    "{{ mood }}{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}"
    "{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function.name }}(){% endfor %}"
    "{{ '<|done|>' if m.role == 'assistant' else ';' }}{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
DONE, ASKED = TOKENIZER_SIZE, {"role": "user", "content": "Go"}
TOOLS = {name: [{"type": "function", "function": {"name": name, "parameters": {}}}] for name in ("sum", "max")}
PAIRS = [{"prompt": text, "chosen": text.upper(), "rejected": "no"} for text in ("one", "two", "three")]


def calling(name):
    return {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": {}}}]}


def _tune_and_prefer(folder, tuning, runs):
    run(folder / "tuned", tuning)
    assert main(["export", str(folder / "tuned"), "--output", str(folder / "adapter")]) == 0
    outcomes = {}
    for name, values, stop_after in runs:
        try:
            run(folder / name, values, stop_after=stop_after)
        except UserError as error:
            outcomes[name] = str(error)
    with tiny_trainer(runs[0][1]) as trainer:
        prompts = [
            {"prompt": "Go", "tools": TOOLS["sum"]},
            {"messages": [ASKED, calling("sum")], "tools": TOOLS["max"]},
        ]
        return outcomes, LiveModel(trainer.run).generate(prompts, 12)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """The folder with every run, the DPO runs' settings, their refusals, and what a callback's model answers."""
    folder = tmp_path_factory.mktemp("stages")
    chats = [{"messages": [ASKED, calling(name)], "tools": tools} for name, tools in TOOLS.items()]
    with_tools = [
        {"prompt": [ASKED], "chosen": [calling(name)], "rejected": "no", "tools": tools}
        for name, tools in TOOLS.items()
    ]
    shared = SIZES | FP32 | {"model.pretrained": str(save_llama(folder / "model")), "lora.enable": True}
    shared |= {"training.seq_len": 64, "training.global_batch_size": 3, "training.local_batch_size": 3}
    shared |= {"data.packing": False, "training.max_norm": 1.0}
    tuning = shared | {"training.dataset": "sft", "training.dataset_path": str(write_rows(folder / "sft.jsonl", chats))}
    tuning |= {"data.chat_template": TEMPLATE, "data.chat_template_kwargs": {"mood": "!"}, "training.steps": 50}
    tuning |= {"model.new_special_tokens": ["<|done|>"], "optimizer.lr": 1e-2}

    def on(name, rows):
        return {"training.dataset_path": str(write_rows(folder / f"{name}.jsonl", rows))}

    fresh = shared | on("pairs", PAIRS) | {"training.dataset": "preference", "training.steps": 3, "optimizer.lr": 3e-4}
    dpo, anew = (
        fresh | {"lora.init_adapter": str(folder / "adapter")},
        {"checkpoint.exclude_from_loading": ["dataloader"]},
    )
    of_checkpoint = fresh | {"checkpoint.initial_load_path": str(folder / "tuned")}
    takes_over = {"checkpoint.initial_load_path": str(folder / "start/checkpoint/step-1")}
    takes_over |= {"checkpoint.initial_load_model_only": False}
    runs = [
        ("with_tools", dpo | on("with_tools", with_tools), None),
        ("start", dpo, 1),
        ("start", dpo, None),
        ("taken_over", dpo | takes_over, None),
        ("of_checkpoint", of_checkpoint, 1),
        ("of_checkpoint", of_checkpoint, None),
        ("base", dpo | {"dpo.reference": "base"}, 1),
        ("base", dpo, None),
        ("changed", dpo, 1),
        ("changed", dpo | {"dpo.reference": "base"}, None),
        ("more_pairs", dpo | on("fewer", PAIRS[:1]) | {"optimizer.lr": 0.0}, 1),
        ("more_pairs", dpo | anew, None),
        ("own_template", dpo | {"data.chat_template": CHAT_TEMPLATE, "training.steps": 1}, None),
    ]
    return folder, dpo, *on_ranks(1, _tune_and_prefer, folder, tuning, runs)[0]


def adapted(folder, **more):
    with torch.random.fork_rng(devices=[]):
        return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **more)


def test_the_reference_is_the_adapter_that_the_run_starts_from(chain, tmp_path):
    folder, dpo, refusals, _ = chain
    tokenizer = AutoTokenizer.from_pretrained(folder / "adapter", chat_template=TEMPLATE.replace("{{ mood }}", "!"))
    tokenizer.save_pretrained(tmp_path)
    config = tiny_config(RUN | dpo | {"model.pretrained": str(tmp_path)})
    paper = tuned_by_the_paper(config, adapted(folder / "adapter", is_trainable=True), adapted(folder / "adapter"))
    assert paper.losses[0] == pytest.approx(math.log(2)) and paper.losses[-1] < 0.65
    for name in ("start", "of_checkpoint"):  # each was stopped and resumed
        assert logged(folder / name, "loss") == pytest.approx(paper.losses, rel=1e-4)
    assert logged(folder / "taken_over", "loss") == pytest.approx(paper.losses[1:], rel=1e-4)
    assert logged(folder / "more_pairs", "loss")[:2] == pytest.approx([math.log(2)] * 2, rel=1e-5)

    base = load_llama(folder / "model")
    base.resize_token_embeddings(DONE + 1, mean_resizing=False)
    for table in (base.get_input_embeddings(), base.get_output_embeddings()):
        table.weight.data[DONE] = table.weight.data[:DONE].mean(0)
    paper = tuned_by_the_paper(config, adapted(folder / "adapter", is_trainable=True), base)
    assert abs(paper.losses[0] - math.log(2)) > 0.05
    assert logged(folder / "base", "loss") == pytest.approx(paper.losses, rel=1e-4), "it resumed without the key"
    assert list(refusals) == ["changed"] and 'began with dpo.reference = "start"' in refusals["changed"]


def test_the_adapters_new_tokens_are_known_before_the_run_starts(chain):
    config = tiny_config(chain[1])
    assert list(new_token_ids(config, None)) == [DONE]


@pytest.mark.parametrize(
    ("name", "flags"), [("with_tools", []), ("with_tools", ["--merge"]), ("of_checkpoint", []), ("own_template", [])]
)
def test_an_export_has_the_first_stages_template_tokens_and_stop_tokens(chain, tmp_path, name, flags):
    assert main(["export", str(chain[0] / name), "--output", str(tmp_path), *flags]) == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.chat_template == (CHAT_TEMPLATE if name == "own_template" else TEMPLATE)
    assert tokenizer.convert_tokens_to_ids("<|done|>") == DONE
    assert DONE in GenerationConfig.from_pretrained(tmp_path).eos_token_id


def test_the_result_calls_the_tool_that_a_prompt_offers(chain, tmp_path, capsys):
    folder, _, _, in_a_callback = chain
    assert main(["export", str(folder / "with_tools"), "--output", str(tmp_path / "out")]) == 0
    tokenizer, model = AutoTokenizer.from_pretrained(tmp_path / "out"), adapted(tmp_path / "out")
    for name, tools in TOOLS.items():
        ids = tokenizer.apply_chat_template([ASKED], tools, add_generation_prompt=True, mood="!", return_tensors="pt")
        new = model.generate(**ids, max_new_tokens=12, do_sample=False, eos_token_id=DONE)[
            0, ids["input_ids"].shape[1] :
        ]
        assert tokenizer.decode(new) == f"{name}()<|done|>"

    rows = [{"prompt": "Go", "tools": TOOLS["sum"]}, {"messages": [ASKED], "tools": json.dumps(TOOLS["max"])}]
    prompts = write_rows(tmp_path / "prompts.jsonl", rows)
    step = shutil.copytree(folder / "with_tools/checkpoint/step-3", tmp_path / "step-3")
    for source in (step, tmp_path / "out"):
        capsys.readouterr()
        assert main(["generate", str(source), "--prompts-file", str(prompts)]) == 0
        assert [json.loads(line)["completion"] for line in capsys.readouterr().out.splitlines()] == ["sum()", "max()"]
    assert in_a_callback == ["sum()", "max()"]

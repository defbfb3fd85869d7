"""`generate`, against transformers' greedy decoding."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests import simdevice
from tests.support.chat_oracle import oracle
from tests.support.data_fixtures import make_tokenizer, write_rows
from tests.support.hf_models import LLAMA3_ROPE, load_llama, peft_adapter, save_llama, save_tokenizer
from tests.support.random_chats import CHANGING_TEMPLATES, random_chat
from tests.support.saved_runs import TOKENS, save_run
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.cli import main
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.export import export_checkpoint
from torchtitan_ext.inference.generation import generate_tokens, stream_text
from torchtitan_ext.inference.placement import Room, load_for_inference
from torchtitan_ext.inference.prompts import Prompt, Prompter, read_prompts
from torchtitan_ext.inference.trained import trained_model

CPU = torch.device("cpu")
PROMPT = "The target list"
QLORA = {"lora": True, "config": {"lora.quantize_base": "nf4"}}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("base"), rope_parameters=LLAMA3_ROPE)


@pytest.fixture
def generate(capsys):
    def run(folder, *flags):
        capsys.readouterr()
        assert main(["generate", str(folder), "--prompt", PROMPT, "--max-new-tokens", "40", *flags]) == 0
        return capsys.readouterr().out.removesuffix("\n")

    return run


def transformers_text(folder, chat, prompt=PROMPT, system=None):
    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), load_llama(folder)
    if chat:
        messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    else:
        inputs = tokenizer(prompt)
    prompt = inputs["input_ids"]
    new = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)[0, len(prompt) :].tolist()
    if torch.isin(torch.tensor(new[-1]), torch.tensor(model.generation_config.eos_token_id)):
        new.pop()
    assert len(set(new)) > 5
    return tokenizer.decode(new)


@pytest.mark.parametrize(
    "kind", [{}, {"config": {"training.dataset": "sft"}}, {"lora": True}, QLORA], ids=["text", "sft", "lora", "qlora"]
)
def test_a_run_generates_as_its_export_does_in_transformers(base, tmp_path, generate, kind):
    run = save_run(tmp_path / "run", base, **kind)
    export_checkpoint(run.step_folder, tmp_path / "out", merge=True)
    is_chat = "training.dataset" in kind.get("config", {})
    assert generate(run.dump_folder) == transformers_text(tmp_path / "out", is_chat)


def test_exported_folders_generate_too(base, tmp_path, generate):
    assert generate(base) == transformers_text(base, chat=True)
    assert generate(base, "--no-chat") == transformers_text(base, chat=False)
    run = save_run(tmp_path / "run", base, lora=True)
    export_checkpoint(run.step_folder, tmp_path / "adapter")
    assert generate(tmp_path / "adapter", "--no-chat") == generate(run.dump_folder) != generate(base, "--no-chat")


def test_a_system_message_and_a_file_of_prompts(base, tmp_path, generate, capsys):
    assert generate(base, "--system", "Be brief.") == transformers_text(base, True, system="Be brief.")
    prompts = [PROMPT, "An object"]
    (tmp_path / "lines.txt").write_text("\n\n".join(prompts))
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    expected = [{"prompt": each, "completion": transformers_text(base, True, each, "Be brief.")} for each in prompts]
    for name in ("lines.txt", "rows.jsonl"):
        flags = ["--prompts-file", str(tmp_path / name), "--system", "Be brief.", "--max-new-tokens", "40"]
        capsys.readouterr()
        assert main(["generate", str(base), *flags]) == 0
        assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected


def test_sampling_follows_the_seed_and_the_temperature(base, generate):
    first, again, other = (generate(base, "--temperature", "1", "--seed", seed) for seed in "112")
    assert first == again != other
    assert generate(base, "--temperature", "1e-9") == generate(base)


def test_generation_ends_before_a_stop_token(base, tmp_path):
    model = trained_model(SavedCheckpoint(save_run(tmp_path, base).step_folder))

    def tokens(stop_ids):
        llama = load_for_inference(model, Room(CPU, 2**30), 32)
        return list(generate_tokens(llama, CPU, [0, 9], max_new_tokens=20, vocab_size=100, stop_ids=stop_ids))

    endless = tokens(())
    assert len(endless) == 20 and max(endless) < 100
    assert tokens([endless[5]]) == endless[: endless.index(endless[5])]


def test_a_character_is_streamed_whole():
    tokenizer = load_tokenizer(None)
    pieces = stream_text(tokenizer, tokenizer.encode("日本"), tokenizer.encode("é🙂!"))
    assert list(filter(None, pieces)) == ["é", "🙂", "!"]


@pytest.mark.parametrize("kind", [{}, QLORA], ids=["full", "qlora"])
def test_a_model_that_does_not_fit_gives_the_same_logits(tmp_path, caplog, kind):
    run = save_run(tmp_path / "run", save_llama(tmp_path / "base", tie_word_embeddings=True), **kind)
    model = trained_model(SavedCheckpoint(run.step_folder))
    in_bf16 = load_for_inference(model, Room(CPU, 600_000), 8)(TOKENS)
    assert in_bf16.dtype == torch.bfloat16
    assert (in_bf16 - run.model(TOKENS)).norm() < 0.05 * run.model(TOKENS).norm()
    assert torch.equal(load_for_inference(model, Room(CPU, 200_000, 2**30), 8)(TOKENS), in_bf16)
    assert "read again" not in caplog.text
    assert torch.equal(load_for_inference(model, Room(CPU, 0), 8)(TOKENS), in_bf16)
    assert "read again" in caplog.text


def test_on_an_accelerator_that_is_large_enough_and_on_one_that_is_not(tmp_path, generate):
    simdevice.require()
    run = save_run(tmp_path / "run", save_llama(tmp_path / "base", num_hidden_layers=12), **QLORA)
    program = (
        "import gc, sys, torch; from tests import simdevice; from torchtitan_ext.cli import main\n"
        "for capacity in (2**26, 2**20):\n"
        "    simdevice.set_capacity(capacity); simdevice.reset_counters()\n"
        "    assert main(sys.argv[1:]) == 0 and simdevice.counters().peak_bytes > capacity / 64\n"
        "    print(end='<end>'); gc.collect()"
    )
    command = [sys.executable, "-c", program, "generate", run.dump_folder, "--prompt", PROMPT, "--max-new-tokens", "8"]
    output = subprocess.run(command, env=simdevice.environment(), check=True, stdout=subprocess.PIPE).stdout.decode()
    roomy, tight, _ = output.split("\n<end>")
    assert roomy == generate(run.dump_folder, "--max-new-tokens", "8")
    assert tight[0] == roomy[0]  # bf16 may part ways with fp32 later on


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--temperature", "-1"], "--temperature"), (["--max-new-tokens", "0"], "at least 1"), (["--step", "3"], "steps")],
)
def test_bad_arguments_are_explained(base, capsys, flags, message):
    assert main(["generate", str(base), "--prompt", "x", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "x " * 200_000], "the limit for this model is 32,768"),
        (["--prompt", "x" * 2_000_000], "1,000,000"),
        (["--prompt", "x", "--max-new-tokens", str(10**10)], "Lower --max-new-tokens"),
    ],
    ids=["tokens", "characters", "new tokens"],
)
def test_a_length_beyond_the_limit_is_refused_with_it(base, capsys, flags, message):
    assert main(["generate", str(base), *flags]) == 1
    assert message in capsys.readouterr().err


def test_a_prompt_is_read_as_a_training_row_is(tmp_path):
    chat, template = random_chat(3), CHANGING_TEMPLATES["tools at the last question"]
    system, asked = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add\n\n1 and 2"}
    spoken = [{"from": "human", "value": asked["content"]}]
    rows = [
        (chat, chat["messages"][:-1]),
        ({"instruction": "Add", "input": "1 and 2", "output": "3", "system_prompt": "Be brief."}, [system, asked]),
        ({"conversations": spoken, "tools": json.dumps(chat["tools"])}, [asked]),
        ({"question": asked["content"], "chosen": "3", "rejected": "4"}, [asked]),
        ({"chosen": [asked, chat["messages"][-1]], "rejected": [asked, chat["messages"][-1]]}, [asked]),
    ]
    prompter = Prompter(replace(make_tokenizer("chatml"), chat_template=template), is_chat=True)
    prompts = read_prompts(write_rows(tmp_path / "a.jsonl", [row for row, _ in rows]), None)
    for prompt, (row, messages) in zip(prompts, rows, strict=True):
        given = {"tools": chat["tools"] if "tools" in row else None, "chat_template": template, "return_dict": False}
        expected = oracle("chatml").apply_chat_template(messages, add_generation_prompt=True, **given)
        assert prompter.tokens(prompt) == prompter.tokens(Prompt.of(row)) == expected


def test_what_the_template_leaves_out_of_a_prompt_is_named(base, tmp_path, caplog, capsys):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "Go", "tools": random_chat(0)["tools"], "mood": "calm"}])
    flags = ["generate", str(base), "--prompts-file", str(path), "--max-new-tokens", "1"]
    assert main(flags) == 0
    said = caplog.text + capsys.readouterr().err
    assert 'does not read "tools"' in said and '"mood" is not read' in said
    assert main([*flags, "--no-chat"]) == 1 and "need the chat template" in capsys.readouterr().err


def test_an_adapter_with_no_tokenizer_speaks_as_its_base(base, tmp_path, generate):
    peft_adapter(base, tmp_path / "adapter", target_modules=["q_proj"]).merge_and_unload().save_pretrained(
        tmp_path / "m"
    )
    assert generate(tmp_path / "adapter") == transformers_text(save_tokenizer(tmp_path / "m"), chat=True)


@pytest.mark.filterwarnings("ignore:.*save_embedding_layers")
@pytest.mark.parametrize(
    ("target", "start", "message"),
    [
        ("lm_head", True, "has an adapter on lm_head"),
        ("embed_tokens", True, "has an adapter on embed_tokens"),
        *(("v_proj", start, f"init_lora_weights to '{start}'") for start in ("astra", "pissa_niter_4", "yet_unknown")),
        *(("v_proj", start, None) for start in ("gaussian", "eva", False)),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused_with_the_cause(base, tmp_path, capsys, target, start, message):
    peft_adapter(base, tmp_path, target_modules=["q_proj", target])
    settings = tmp_path / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"init_lora_weights": start}))
    assert main(["generate", str(tmp_path), "--prompt", "x", "--max-new-tokens", "1"]) == bool(message)
    assert (message or "") in capsys.readouterr().err


def test_an_adapter_that_has_trained_the_biases_is_refused_with_that_cause(tmp_path, capsys):
    from peft import LoraConfig, get_peft_model
    from transformers import Qwen2Config, Qwen2ForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=384, num_hidden_layers=1, **sizes))
    model.save_pretrained(save_tokenizer(tmp_path / "base"))
    get_peft_model(model, LoraConfig(target_modules=["q_proj"], bias="lora_only")).save_pretrained(tmp_path / "lora")
    assert main(["generate", str(tmp_path / "lora"), "--prompt", "x", "--base-path", str(tmp_path / "base")]) == 1
    assert "biases too" in capsys.readouterr().err

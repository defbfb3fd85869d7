"""What a run on transformers' modules leaves: folders that transformers and PEFT load, and checkpoints that resume."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.tiny_models import load_model
from tests.support.adapters import LORA, QLORA
from tests.support.ranks import on_ranks
from tests.support.runs import STEPS, final_state, run
from tests.support.training import FP32, OFFLOAD, tiny_trainer
from tests.support.transformers_models import folder_of, run_of
from torchtitan_ext import export
from torchtitan_ext.checkpoint.reader import SavedCheckpoint
from torchtitan_ext.cli import main
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.errors import UserError
from torchtitan_ext.inference.generation import generate_tokens
from torchtitan_ext.inference.placement import place
from torchtitan_ext.inference.trained import trained_model

TOKENS = torch.tensor([[0, 40, 77, 384, 385, 130, 9, 201, 55]])
NEW_TOKENS = {"model.new_tokens": [f"<new {number}>" for number in range(8)]}  # three more than there are spare rows


def trained_logits(runs):
    """Each run's logits for TOKENS."""
    found = []
    for values in runs:
        with tiny_trainer(values) as trainer:
            trainer.loop()
            found.append(trainer.model(TOKENS))
    return found


def tuning(model_type, folder):
    settings = {"job.dump_folder": str(folder), "checkpoint.enable": True, "training.steps": 2, "optimizer.lr": 1e-2}
    return run_of(model_type) | FP32 | OFFLOAD | {"training.global_batch_size": 2} | settings


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(input_ids=TOKENS).logits.detach(), expected, rtol=1e-4, atol=1e-4)


TYPES = [
    "qwen3_5_moe",
    "gemma4",
    "deepseek_v3",
    "gpt2",
    "mistral3",
    "gpt_oss",
    "qwen3_5",
    "qwen4_moe",
    "nemotron_h",
    "lfm2",
    "gpt_neox",
    "mixtral",
]


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.exhaustive_cases(*TYPES[5:])
def test_exports_and_adapters_give_our_logits(model_type, tmp_path):
    from peft import PeftModel

    runs = [tuning(model_type, tmp_path / name) | method for name, method in (("full", {}), ("lora", LORA))]
    (full, lora), base = on_ranks(1, trained_logits, runs)[0], folder_of(model_type)
    assert_same_logits(load_model(export(tmp_path / "full", tmp_path / "model")), full)
    assert_same_logits(load_model(export(tmp_path / "lora", tmp_path / "merged", merge=True)), lora)
    adapter = export(tmp_path / "lora", tmp_path / "adapter")
    assert_same_logits(PeftModel.from_pretrained(load_model(base), adapter), lora)
    assert not torch.allclose(load_model(base)(input_ids=TOKENS).logits, lora, atol=1e-2)

    before, after = (load_file(folder / "model.safetensors") for folder in (base, tmp_path / "model"))
    assert {name: each.shape for name, each in before.items()} == {name: each.shape for name, each in after.items()}
    assert all(torch.equal(before[name], after[name]) for name in before if "vis" in name or "score_correction" in name)


def test_what_was_not_trained_keeps_its_dtype_and_its_files(tmp_path):
    base = shutil.copytree(folder_of("qwen3_5"), tmp_path / "base")
    tensors = {
        name: each if "A_log" in name else each.bfloat16()
        for name, each in load_file(base / "model.safetensors").items()
    }
    others = {"mtp.fc.weight": torch.randn(3, 5).half(), "mtp.count": torch.tensor(2**40 + 1)}
    save_file(tensors | others, base / "model.safetensors")
    (base / "preprocessor_config.json").write_text("{}")
    on_ranks(1, trained_logits, [tuning("qwen3_5", tmp_path / "run") | {"model.pretrained": str(base)}])

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"needs the folder that it began with.*--base-path"):
        export(tmp_path / "run", tmp_path / "model")
    folder = export(tmp_path / "run", tmp_path / "model", dtype="bfloat16", base_path=str(moved))
    after = load_file(folder / "model.safetensors")
    assert {name: each.dtype for name, each in after.items()} == {n: e.dtype for n, e in (tensors | others).items()}
    assert all(torch.equal(after[name], each) for name, each in others.items())
    assert (folder / "preprocessor_config.json").exists()
    assert json.loads((folder / "config.json").read_text())["architectures"] == ["Qwen3_5ForConditionalGeneration"]


def test_new_tokens_are_trained_through_a_scaled_embedding_and_exported(tmp_path):
    runs = [
        tuning("gemma2", tmp_path / name) | NEW_TOKENS | method for name, method in (("full", {}), ("qlora", QLORA))
    ]
    for name, logits in zip(("full", "qlora"), on_ranks(1, trained_logits, runs)[0], strict=True):
        assert logits.shape[-1] == 392
        assert_same_logits(load_model(export(tmp_path / name, tmp_path / f"{name}-model", merge=True)), logits)


def _run(folder, values, stop_after=None):
    run(folder, values, stop_after)


def test_it_resumes_exactly_and_under_another_layout_and_generates(tmp_path, capsys):
    values = run_of("deepseek_v3") | FP32 | OFFLOAD | {"training.global_batch_size": 2, "optimizer.lr": 0.01}
    on_ranks(1, _run, tmp_path / "unbroken", values)
    for name, ranks in (("same", 1), ("other", 2)):
        on_ranks(ranks, _run, tmp_path / name, values, 2)
        on_ranks(1, _run, tmp_path / name, values)
    unbroken = final_state(tmp_path / "unbroken")
    torch.testing.assert_close(final_state(tmp_path / "same"), unbroken, rtol=0, atol=0)
    torch.testing.assert_close(final_state(tmp_path / "other"), unbroken, rtol=1e-3, atol=1e-4)

    exported = export(tmp_path / "same", tmp_path / "model")
    model, tokenizer = load_model(exported), load_tokenizer(exported)
    tokens = prompt = [tokenizer.bos_id, *tokenizer.encode("The")]
    for _ in range(6):
        tokens = [*tokens, int(model(torch.tensor([tokens])).logits[0, -1, : tokenizer.vocab_size].argmax())]
    for folder in (tmp_path / "same", exported):
        assert main(["generate", str(folder), "--prompt", "The", "--max-new-tokens=6", "--no-chat"]) == 0
        assert capsys.readouterr().out == tokenizer.decode(tokens[len(prompt) :]) + "\n"

    cpu, saved = torch.device("cpu"), SavedCheckpoint(tmp_path / f"same/checkpoint/step-{STEPS}")
    from_disk, places = place(trained_model(saved), cpu, torch.float32)
    new = generate_tokens(from_disk, cpu, prompt, max_new_tokens=2, vocab_size=tokenizer.vocab_size, stop_ids=())
    assert places["nowhere"] and list(new) == tokens[len(prompt) :][:2]

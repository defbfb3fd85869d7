"""From a real run to its export: transformers must find the held-out loss that the trainer did."""

import json

import pytest
import torch
import torch.nn.functional as F

from tests.support.hf_models import LLAMA3_ROPE, load_adapter, load_llama, save_llama
from tests.support.ranks import on_ranks
from tests.support.training import FP32, OFFLOAD, TINY, tiny_trainer
from torchtitan_ext.cli import main
from torchtitan_ext.data.chats.templates import NAMED_TEMPLATES

pytestmark = pytest.mark.quick

LORA = {"lora.enable": True, "lora.rank": 4, "optimizer.lr": 1e-2}


def fine_tuning(folder, **base):
    rows = ({"prompt": f"Double {n}", "completion": str(2 * n)} for n in range(60))
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {
        **{key: None for key in TINY if key.startswith("model.")},
        **FP32,
        **OFFLOAD,
        "job.dump_folder": str(folder / "run"),
        "model.pretrained": str(save_llama(folder / "base", rope_parameters=LLAMA3_ROPE, **base)),
        "training.dataset": "sft",
        "training.dataset_path": str(folder / "rows.jsonl"),
        "training.seq_len": 64,
        "training.global_batch_size": 4,
        "training.local_batch_size": 2,
        "training.steps": 3,
        "data.packing": False,
        "validation.enable": True,
        "validation.split_ratio": 0.1,
        "checkpoint.enable": True,
        "checkpoint.last_save_in_hf": True,
    }


def train(values):
    with tiny_trainer(values) as trainer:
        trainer.loop()
        return trainer.validate(), list(trainer.run.held_out)


METHODS = {
    "full": {},
    "lora": LORA,
    "qlora": LORA | {"lora.quantize_base": "nf4"},
    "lora, TP": LORA | {"parallelism.tensor_parallel_degree": 2, "lora.modules_to_save": ["norm", "lm_head"]},
    "float8 base": LORA | {"model.converters": ["float8"]},  # which the CPU dequantises, so only weights are rounded
}


@pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
def test_the_export_is_the_model_that_was_trained(tmp_path, method):
    losses, batches = zip(*on_ranks(2, train, fine_tuning(tmp_path) | method), strict=True)
    inputs, labels = (
        torch.cat([getattr(batch, field) for own in batches for batch in own]) for field in ("inputs", "labels")
    )

    def loss_of(model):
        return F.cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten()).item()

    last_save = tmp_path / "run" / "huggingface" / "step-3"
    assert main(["export", str(tmp_path / "run"), "--output", str(tmp_path / "merged"), "--merge"]) == 0
    assert loss_of(load_llama(tmp_path / "merged")) == pytest.approx(losses[0], abs=1e-5)
    saved_loss = loss_of(load_adapter(last_save) if method else load_llama(last_save))
    assert saved_loss < loss_of(load_llama(tmp_path / "base")) - 0.05
    if method.keys().isdisjoint(["lora.quantize_base", "model.converters"]):  # PEFT has the unquantised base
        assert saved_loss == pytest.approx(losses[0], abs=1e-5)


def exported_json(folder, name):
    return json.loads((folder / "run" / "huggingface" / "step-3" / name).read_text())


def test_a_base_model_is_exported_with_the_default_template(tmp_path):
    on_ranks(1, train, fine_tuning(tmp_path, chat_template=None))
    assert exported_json(tmp_path, "tokenizer_config.json")["chat_template"] == NAMED_TEMPLATES["plain"]


def test_the_chosen_template_and_the_models_stop_tokens_are_exported(tmp_path):
    on_ranks(1, train, fine_tuning(tmp_path) | {"data.chat_template": "plain"})
    assert exported_json(tmp_path, "tokenizer_config.json")["chat_template"] == NAMED_TEMPLATES["plain"]
    assert exported_json(tmp_path, "generation_config.json")["eos_token_id"] == [1, 3]

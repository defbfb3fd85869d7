"""The trainer as a user meets it."""

import json
import math
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support import REPOSITORY
from tests.support.adapters import LORA, SIZES, chats
from tests.support.hf_models import load_llama, save_llama
from tests.support.training import FP32, OFFLOAD, assert_matches_in_fp32, reference, tiny_config, train, whole_batches
from torchtitan_ext.config.load import load_config
from torchtitan_ext.errors import UserError
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.extensions.compile import obstacle_to_inductor


def test_the_default_run_learns_and_says_nothing_else(tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "torchtitan_ext", "train"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr + result.stdout
    steps = [json.loads(line) for line in (tmp_path / "outputs" / "metrics.jsonl").read_text().splitlines()]
    assert [step["step"] for step in steps] == list(range(1, 21))
    assert steps[0]["loss"] > math.log(2048) > math.log(100) > steps[-1]["loss"]


@pytest.mark.parametrize("path", sorted((REPOSITORY / "train_configs").glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_configs_load_by_name_without_a_notice(path):
    assert load_config(path.name, [], BUILT_IN).notices == ()


@pytest.mark.parametrize("tied", [False, True])
def test_the_first_loss_of_a_pretrained_model_is_transformers(tied, tmp_path):
    folder = save_llama(tmp_path, tie_word_embeddings=tied)
    values = FP32 | SIZES | {"model.pretrained": str(folder), "training.steps": 1, "training.local_batch_size": 6}
    (batch,) = whole_batches(tiny_config(values))
    theirs = F.cross_entropy(load_llama(folder)(batch.inputs).logits.flatten(0, 1), batch.labels.flatten())
    assert train(values | OFFLOAD, 2).losses[0] == pytest.approx(theirs.item(), abs=1e-5)


@pytest.mark.skipif(obstacle_to_inductor("cpu") is not None, reason=str(obstacle_to_inductor("cpu")))
def test_inductor_matches_one_process():
    values = FP32 | {"model.n_layers": 2, "training.local_batch_size": 24, "training.loss_chunk_tokens": 768}
    assert_matches_in_fp32(train(values | OFFLOAD | {"compile.enable": True}), reference(values))


@pytest.mark.parametrize("untrained", [False, True])
def test_chat_tokens_that_a_base_model_never_saw_are_reported(untrained, tmp_path):
    folder = save_llama(tmp_path / "model")
    if untrained:
        tensors = load_file(folder / "model.safetensors")
        tensors["model.embed_tokens.weight"][2:4] = 1e-20 * torch.randn(2, 64)
        save_file(tensors, folder / "model.safetensors")
    values = SIZES | chats(tmp_path) | {"model.pretrained": str(folder), "training.steps": 1}
    warnings = [notice for notice in train(values).notices if "look untrained" in notice]
    assert [("<|turn|>" in warning, "<|begin|>" in warning) for warning in warnings] == [(True, False)] * untrained
    if untrained:
        (advice,) = (notice for notice in train(values | LORA).notices if "look untrained" in notice)
        ids = re.search(r"--lora.trainable_token_indices ([\d,]+\d)", advice)[1]
        assert ids == "2,3" and not train(values | LORA | {"lora.trainable_token_indices": ids}).notices


def test_a_spare_token_beyond_the_models_table_is_an_error_only_if_the_data_uses_it(tmp_path):
    folder = save_llama(tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"pad_token": "<spare>"}))
    values = SIZES | chats(tmp_path) | {"model.pretrained": str(folder), "training.steps": 1}
    assert math.isfinite(train(values).losses[0])
    template = "{% for m in messages %}{{ m.content }}{{ pad_token }}{% endfor %}"
    with pytest.raises(UserError, match=r":1 uses the token <spare>, whose id is 384"):
        train(values | {"data.chat_template": template})

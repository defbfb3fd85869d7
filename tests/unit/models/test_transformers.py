"""What the survey, the probes and the check make of models that are odd, and of settings that this path lacks."""

import json
import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.tiny_models import save_tiny_model
from tests.support.hf_models import save_llama, save_tokenizer
from tests.support.planning import workload
from tests.support.ranks import on_ranks
from tests.support.training import FLOAT8, FP32, tiny_trainer
from tests.support.transformers_models import RUN, folder_of, run_of
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.hf.config import read_architecture
from torchtitan_ext.models.hf.hub import ModelFiles
from torchtitan_ext.models.transformers import interfaces
from torchtitan_ext.models.transformers.description import describe
from torchtitan_ext.models.transformers.probes import GatedMLP, Norm, probe_mlp, probe_norm


def architecture_of(folder, implementation="auto"):
    return read_architecture(ModelFiles(str(folder)), (), implementation)


def test_auto_takes_a_native_family_only_if_it_computes_the_model(tmp_path):
    assert architecture_of(folder_of("llama")).family == "llama"
    with_biases = save_llama(tmp_path, attention_bias=True)
    assert architecture_of(with_biases).family == architecture_of(folder_of("lfm2")).family == "transformers"
    with pytest.raises(UserError, match=r"'lfm2'.*--model\.implementation auto"):
        architecture_of(folder_of("lfm2"), "native")


def test_a_native_run_imports_no_transformers():
    program = "import sys, torchtitan_ext.launch.training, torchtitan_ext.export; print('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "False\n"


def test_gemmas_shared_keys_and_per_layer_embeddings_are_in_the_bundle():
    args = architecture_of(folder_of("gemma4"))
    stem, *blocks, _ = plain_spec(args).chain.units
    assert sorted(stem.writes.values()) == [8, 8, 8, 8, 48]
    assert [len(block.writes) - 1 for block in blocks] == [2, 2, 0, 0]
    for writer, reader in zip(blocks[:2], blocks[2:], strict=True):
        assert set(writer.writes) < set(reader.reads)
    assert describe(args).survey.own_attention is None
    assert not any("vision" in str(each.hf_name) for each in plain_spec(args).parameters.values())


def test_the_spec_knows_the_experts_that_a_token_uses():
    spec = plain_spec(architecture_of(folder_of("qwen3_moe")))
    stack = spec.parameters["layers.0.mlp.experts.gate_up_proj.weight"]
    assert (stack.experts, stack.used_per_token) == (6, 2)
    assert not spec.parameters["layers.0.mlp.gate.weight"].is_block_matrix


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"parallelism.tensor_parallel_degree": 2}, "Tensor parallel needs a native family.*tensor_parallel_degree 1"),
        ({"parallelism.pipeline_parallel_degree": 2}, "Pipeline parallel needs a native family"),
        ({"compile.enable": True}, r"torch\.compile needs a native family.*compile\.enable"),
        (FLOAT8, "float8 needs a native family"),
        ({"training.tile_tokens": 8}, r"Tiling needs a native family.*training\.tile_tokens"),
        ({"training.seq_len": 300}, r"has learnt 256 positions\. Use --training\.seq_len 256"),
        ({"lora.enable": True, "lora.targets": ["q_proj"]}, "'q_proj' matches no layer.*c_attn"),
        ({"model.pretrained": None}, '"transformers" needs a config.json'),
    ],
)
def test_what_it_lacks_is_refused_by_name(values, message):
    with pytest.raises(UserError, match=message):
        workload(run_of("gpt2") | {"training.local_batch_size": 2} | values, 2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "novel"}, r"'novel', which transformers [\d.]+ does not know.*pip install --upgrade"),
        ({"model_type": "t5"}, "an encoder with a decoder"),
        ({"model_type": "vit"}, "no causal language model of the type 'vit'"),
        ({"model_type": "lfm2", "hidden_size": "wide"}, r"transformers cannot build it \(.*hidden_size"),
        ({"model_type": "hrm_text", "num_hidden_layers": 2}, "it runs a block more than once"),
    ],
)
def test_a_folder_that_is_no_chain_or_no_language_model_is_refused_with_the_reason(settings, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(UserError, match=message):
        architecture_of(tmp_path)


REMOTE_CODE = """
from pathlib import Path
from transformers import MistralConfig, MistralForCausalLM

Path({mark!r}).touch()

class OwnConfig(MistralConfig):
    model_type = "own"

class OwnModel(MistralForCausalLM):
    config_class = OwnConfig
"""


def _first_loss(values):
    with tiny_trainer(values) as trainer:
        return trainer.step().loss


def test_a_folders_own_code_runs_only_if_it_is_trusted(tmp_path):
    folder, mark = shutil.copytree(folder_of("mistral"), tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(REMOTE_CODE.format(mark=str(mark)))
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "own"}
    settings["auto_map"] = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (folder / "config.json").write_text(json.dumps(settings))
    values, modules = RUN | {"model.pretrained": str(folder)}, {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    with pytest.raises(UserError, match=r"would run on this machine.*model\.trust_remote_code"):
        on_ranks(1, _first_loss, values, environment=modules)
    assert not mark.exists()
    trusted = on_ranks(1, _first_loss, values | {"model.trust_remote_code": True}, environment=modules)
    assert mark.exists() and trusted == on_ranks(1, _first_loss, run_of("mistral"))


def _kept_apart(values):
    with tiny_trainer(values) as trainer:
        return trainer.run.built.model.kept_apart


def test_only_the_blocks_that_leak_keep_their_examples_apart():
    assert on_ranks(1, _kept_apart, run_of("lfm2")) == [{0, 2}]
    assert on_ranks(1, _kept_apart, run_of("gemma4")) == [set()]


def _with_a_wrong_window(values):
    attend = interfaces.causal_attention
    with patch.object(
        interfaces, "causal_attention", lambda q, k, v, positions, _, scale: attend(q, k, v, positions, 2, scale)
    ):
        return _kept_apart(values)


@pytest.mark.parametrize("precision", [FP32, {}], ids=["fp32", "bf16"])
def test_the_check_refuses_a_route_that_computes_something_else(precision):
    with pytest.raises(UserError, match="its block 0 gives another result in our route"):
        on_ranks(1, _with_a_wrong_window, run_of("mistral") | precision)


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    folder = save_tokenizer(save_tiny_model("bert", tmp_path, is_decoder=False))
    with pytest.raises(UserError, match="not causal"):
        on_ranks(1, _kept_apart, RUN | FP32 | {"model.pretrained": str(folder)})


class RMSNorm(nn.Module):
    def __init__(self, offset=0, centers=False, power=0.5):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(6, device="meta"))
        self.other, self.tiny, self.offset, self.centers, self.power = 0.5, 1e-6, offset, centers, power

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) * self.centers
        return x / (x.square().mean(-1, keepdim=True) + self.tiny) ** self.power * (self.offset + self.weight)


class MLP(nn.Module):
    def __init__(self, activation, limit=float("inf"), dropout=0.0):
        super().__init__()
        self.c, self.b, self.a = (nn.Linear(*sizes, device="meta") for sizes in ((9, 5), (5, 9), (5, 9)))
        self.activation, self.limit, self.dropout = activation, limit, nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.c(self.activation(self.a(x)) * self.b(x).clamp(max=self.limit)))


def test_a_probe_goes_by_what_a_module_computes():
    assert [probe_norm(RMSNorm(offset)) for offset in (0, 1)] == [Norm(6, 1e-6, False), Norm(6, 1e-6, True)]
    assert probe_norm(RMSNorm(2)) is probe_norm(RMSNorm(centers=True)) is probe_norm(RMSNorm(power=0.51)) is None
    assert probe_mlp(MLP(nn.SiLU())) == GatedMLP("a", "b", "c", 9, is_gelu=False)
    assert probe_mlp(MLP(nn.GELU("tanh"))) == GatedMLP("a", "b", "c", 9, is_gelu=True)
    assert probe_mlp(MLP(nn.GELU())) is probe_mlp(MLP(nn.SiLU(), limit=7.0)) is None
    assert probe_mlp(MLP(nn.SiLU(), dropout=0.1)) is None
    assert probe_mlp(MLP(F.silu)) is not None and probe_mlp(MLP(F.relu)) is None

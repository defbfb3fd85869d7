"""Tiny mixtures of experts whose routing is skewed, and what PEFT makes of training adapters on them."""

import functools
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.every_model import one_example_at_a_time
from benchmarks.tiny_models import WIDTH, load_model, save_tiny_model
from tests.support.adapters import LORA
from tests.support.hf_models import save_tokenizer
from tests.support.training import descend_plainly, tiny_config, whole_batches
from tests.support.transformers_models import RUN
from torchtitan_ext.extension import described_spec
from torchtitan_ext.models.hf.names import peft_tensor_name
from torchtitan_ext.models.source import architecture

EXPERTS = 6
_HOME = tempfile.TemporaryDirectory()
_GEMMA = {"enable_moe_block": True, "num_experts": EXPERTS, "top_k_experts": 2, "moe_intermediate_size": 20}
_SETTINGS = {
    "gemma4_text": _GEMMA,
    "gpt_oss": {"num_hidden_layers": 2, "swiglu_limit": 1.0},  # which the tiny model's values pass
    "mixtral": {"num_hidden_layers": 2},
    "qwen3_moe": {"num_hidden_layers": 2},
    "deepseek_v3": {"num_hidden_layers": 3},
}


@functools.cache
def skewed(model_type):
    """Each token takes one of the first two experts, and one of the next two. The last two get none."""
    folder = save_tokenizer(save_tiny_model(model_type, Path(_HOME.name, model_type), **_SETTINGS.get(model_type, {})))
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.shape == (EXPERTS, WIDTH) and name.endswith(".weight"):
            tensor[1], tensor[3], tensor[4:] = -tensor[0], -tensor[2], 0
        elif tensor.shape == (EXPERTS,) and name.endswith("bias"):
            tensor[4:] = -10
    save_file(tensors, folder / "model.safetensors")
    return folder


def mixture(model_type):
    return RUN | {"model.pretrained": str(skewed(model_type)), "training.steps": 2, "training.global_batch_size": 3}


@functools.cache
def with_an_adapter_of_pefts(model_type):
    """It is on the experts and on attention's output, with other ranks and scales, and starts far from zero."""
    from peft import LoraConfig, get_peft_model

    stacks, folder = ["experts.gate_up_proj", "experts.down_proj"], Path(_HOME.name, f"{model_type} adapter")
    patterns = {"rank_pattern": {"experts.down_proj": 3}, "alpha_pattern": {"experts.gate_up_proj": 3}}
    config = LoraConfig(r=2, target_modules=["o_proj"], target_parameters=stacks, init_lora_weights=False, **patterns)
    config.lora_alpha = 1
    torch.manual_seed(0)
    get_peft_model(load_model(skewed(model_type)), config).save_pretrained(folder)
    return mixture(model_type) | LORA | {"lora.rank": None, "lora.init_adapter": str(folder)}


def trained_by_peft(values):
    from peft import PeftModel

    config = tiny_config(values)
    model = PeftModel.from_pretrained(
        load_model(config.model.pretrained), values["lora.init_adapter"], is_trainable=True
    )
    outcome = descend_plainly(config, model, functools.partial(one_example_at_a_time, model), whole_batches(config))
    spec = described_spec(config, architecture(config.model, config.checkpoint))
    theirs = {name.replace(".default", ""): gradient for name, gradient in outcome.gradients.items()}
    outcome.gradients = {}
    for each in (each for each in spec.parameters.values() if each.is_trained):
        gradient = theirs.pop(peft_tensor_name(spec, each))
        if each.experts and each.name.endswith("lora_b"):
            gradient = torch.cat([gradient[:, expert::EXPERTS] for expert in range(EXPERTS)])
        outcome.gradients[each.name] = gradient
    assert not theirs
    return outcome

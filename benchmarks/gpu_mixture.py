"""Qwen3-30B-A3B on random weights, here and in transformers with PEFT. `gpu.py` has the rows."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from gpu_peers import step_of
from harness import TIMED_STEPS, Measurement, time_steps, trainer_for

from torchtitan_ext.config.load import config_from_values
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.machine.device import select_device
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.transformers.published import published_config
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.training import sources

_TINY = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY |= {"num_experts": 16, "moe_intermediate_size": 16, "vocab_size": 320}


class _RepeatedWeights(RandomWeights):
    """Every part is cut from one draw, since drawing 30 billion values would take minutes."""

    def __init__(self, args: ModelArgs) -> None:
        super().__init__(args, seed=0)
        self._drawn = torch.empty(0)

    def read(self, name: str, box: Box) -> torch.Tensor:
        if len(box.sizes) == 1:
            return torch.ones(box.sizes)
        if len(self._drawn) < box.numel:
            self._drawn = (0.02 * torch.randn(box.numel)).bfloat16()
        return self._drawn[: box.numel].view(box.sizes)


def _settings(values: dict[str, Any]) -> dict[str, Any]:
    """Sizes among the `values` stand for a tiny model."""
    return dict(published_config("Qwen/Qwen3-30B-A3B") or {}) | (_TINY if "model.dim" in values else {})


@contextmanager
def mixture_trainer(values: dict[str, Any], **changes: Any) -> Iterator[Any]:
    own = {key: value for key, value in values.items() if not key.startswith("model.")}
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(sources, "starting_weights", lambda model, checkpoint, args, seed: _RepeatedWeights(args)),
    ):
        Path(folder, "config.json").write_text(json.dumps(_settings(values) | changes))
        load_tokenizer(None).save_pretrained(Path(folder))
        with trainer_for(own | {"model.pretrained": folder}) as trainer:
            yield trainer


def our_mixture(values: dict[str, Any]) -> Measurement:
    with mixture_trainer(values) as trainer:
        return time_steps(trainer.step, TIMED_STEPS, select_device("auto", 0))


def mixture_with_peft(values: dict[str, Any]) -> Measurement:
    """bitsandbytes does not quantise fused experts, so the base is in bf16. One sequence at a time fits beside it."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoConfig, AutoModelForCausalLM

    sequences = values["training.local_batch_size"] * values["training.gradient_accumulation_steps"]
    values = values | {"training.local_batch_size": 1, "training.gradient_accumulation_steps": sequences}
    config, device = config_from_values(values, BUILT_IN), select_device("auto", 0)
    sizes = AutoConfig.for_model(**_settings(values), use_cache=False)
    with device:
        model = AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16)
    if device.type != "cuda":  # the simulated device has no grouped matmul
        model.set_experts_implementation("batched_mm")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    adapters = LoraConfig(
        r=config["lora.rank"],
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=stacks,
        rank_pattern=dict.fromkeys(stacks, config["lora.expert_rank"]),
    )
    model = get_peft_model(model, adapters, autocast_adapter_dtype=False).train()
    return time_steps(step_of(model, config, device), TIMED_STEPS, device)

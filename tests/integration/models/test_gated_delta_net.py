"""Qwen3.5's linear attention on our convolution and delta rule: packed, as transformers is on one example at a time."""

import copy
import logging
import sys
from unittest.mock import patch

import pytest
import torch

from benchmarks import every_model
from benchmarks.tiny_models import save_tiny_model, tiny_config
from tests.support.hf_models import save_tokenizer
from tests.support.ranks import on_ranks
from tests.support.training import TINY, tiny_trainer
from torchtitan_ext.kernels.twins import DELTA_NET_TWINS, uses_twin
from torchtitan_ext.models.kernel_sizes import DeltaNetSizes
from torchtitan_ext.models.transformers.build import without_fla
from torchtitan_ext.models.transformers.gated_delta_net import probe_delta_net


def layer_of(model_type, **settings):
    import transformers

    with without_fla(), torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, **settings).get_text_config())
    return next(block.linear_attn for block in model.model.layers if hasattr(block, "linear_attn"))


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe", "qwen4_moe"])
def test_the_probe_finds_what_each_part_does(model_type):
    net = probe_delta_net(layer_of(model_type))
    assert net.inputs == ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
    assert net.arguments[0] == "hidden_states"
    assert (net.log_rate, net.step_bias, net.sizes) == ("A_log", "dt_bias", DeltaNetSizes(2, 8, 4, 8, 4))


def test_a_layer_of_the_same_class_that_computes_something_else_is_left_alone():
    layer = copy.copy(layer_of("qwen3_5"))
    layer.activation = "relu"
    assert probe_delta_net(layer) is None


def _one_packed_step(model_type, folder):
    with without_fla():  # which takes seconds to import
        return every_model.try_type(model_type, folder)


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("model_type", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.exhaustive)])
def test_a_packed_step_is_transformers_on_each_example_and_keeps_no_block_apart(model_type, device, tmp_path):
    assert on_ranks(1, _one_packed_step, model_type, tmp_path, device=device) == [("trains", "")]


def _bf16_steps_with_and_without_fla(folder):
    from tests.simdevice.cuda_operators import FORMULAS

    def missing(*_):
        raise ModuleNotFoundError("No module named 'fla'")

    def step():
        said, handler, logger = [], logging.Handler(), logging.getLogger("torchtitan_ext")
        handler.emit = lambda record: said.append(record.getMessage())
        logger.setLevel(logging.INFO)
        with patch.object(logger, "handlers", [handler]), tiny_trainer(values, checks_twins=True) as trainer:
            used = [twin for twin in DELTA_NET_TWINS if uses_twin(twin, trainer.world.device)]
            return used, trainer.step().grad_norm, "\n".join(said)

    with without_fla():
        save_tokenizer(save_tiny_model("qwen3_5", folder))
    values = dict.fromkeys(key for key in TINY if key.startswith("model.")) | {"model.pretrained": str(folder)}
    values |= {"training.global_batch_size": 2, "training.local_batch_size": 2}
    working = step()
    with patch.dict(FORMULAS, chunked_delta_rule=missing):
        return working, step()


def test_a_run_says_that_it_compiles_and_falls_back_if_fla_is_missing(tmp_path):
    (((used, norm, log), (used_without, norm_without, log_without)),) = on_ranks(
        1, _bf16_steps_with_and_without_fla, tmp_path, device="sim"
    )
    assert used == ["short_conv", "gated_delta_rule"] and log.count("about two minutes the first time") == 1
    assert used_without == ["short_conv"] and "pip install 'fla-core" in log_without and "fla-core>" not in log
    assert norm == pytest.approx(norm_without, rel=1e-5)  # the simulated device computes the reference


def test_fla_is_hidden_only_for_a_while():
    with patch.dict(sys.modules, fla=sys):
        with without_fla(), pytest.raises(ModuleNotFoundError):
            import fla  # noqa: F401
        assert sys.modules["fla"] is sys

"""DPO against its paper's formula, computed with transformers and PEFT."""

import copy
import math

import pytest
import torch

from tests.support.adapters import LORA, SIZES, first_adapter
from tests.support.families import as_ours
from tests.support.hf_models import load_llama, save_llama
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.preferences import preference_data, tuned_by_the_paper
from tests.support.settings import COMPILE, TILES, context, pipeline, recompute, tensor
from tests.support.training import (
    FP32,
    OFFLOAD,
    REFERENCE,
    STOCK,
    TRITON,
    assert_matches_in_bf16,
    assert_matches_in_fp32,
    relative_error,
    tiny_config,
    train_each,
)
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension
from torchtitan_ext.models.source import architecture
from torchtitan_ext.planner.plan import make_plan

ONE_AT_A_TIME = {"training.local_batch_size": 1}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    # In bf16, as real models are: the engines round an fp32 weight that lies half way to different sides.
    run = {"model.pretrained": str(save_llama(folder / "model", dtype=torch.bfloat16)), "training.local_batch_size": 3}
    return SIZES | preference_data(folder) | run | {"optimizer.lr": 3e-5, "training.loss_chunk_tokens": 80}


@pytest.fixture(scope="module")
def paper(job):
    config = tiny_config(job)
    model = load_llama(config.model.pretrained)
    outcome = tuned_by_the_paper(config, model, copy.deepcopy(model))
    outcome.gradients = as_ours(outcome.gradients, architecture(config.model, config.checkpoint).spec)
    return outcome


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, [{}, COMPILE | {"compile.backend": "aot_eager"}, OFFLOAD | ONE_AT_A_TIME | recompute("full") | TILES]),
        (2, [OFFLOAD, STOCK | ONE_AT_A_TIME, tensor(2) | {"model.n_layers": None}, pipeline("1F1B", parts=3)]),
        (2, [context(2) | OFFLOAD]),
    ],
)
def test_full_training_follows_the_paper(job, paper, ranks, settings):
    assert paper.losses[0] == pytest.approx(math.log(2)) and paper.losses[-1] < 0.85 * paper.losses[0]
    for outcome in train_each([job | FP32 | more for more in settings], ranks):
        assert_matches_in_fp32(outcome, paper)
        for ours, theirs in zip(outcome.figures[1:], paper.figures[1:], strict=True):  # at first, margins are noise
            assert ours == pytest.approx(theirs, rel=1e-4)


class WrapsTheLoss(Extension):
    def contribute(self, policies, job):
        policies.cross_entropy_wrappers.append(lambda loss: loss)


def test_an_outside_wrapper_of_the_cross_entropy_is_refused_by_name(job):
    with pytest.raises(UserError, match="WrapsTheLoss wraps the tokens' cross-entropy, but the loss is DPO's"):
        train_each([job | {"job.extensions": [f"{__name__}:WrapsTheLoss"]}])


def test_lora_follows_the_paper_with_the_base_as_its_reference(job):
    from peft import LoraConfig, get_peft_model

    values = job | LORA | FP32 | {"optimizer.lr": 3e-4}
    config = tiny_config(values)
    spec = architecture(config.model, config.checkpoint).spec
    model = get_peft_model(
        load_llama(config.model.pretrained), LoraConfig(r=4, lora_alpha=16, target_modules="all-linear")
    )
    layers = {
        each.module: (model.base_model.model.get_submodule(each.hf_name.removesuffix(".weight")), each)
        for each in spec.parameters.values()
        if each.is_block_matrix
    }
    for name, (layer, _) in layers.items():
        layer.lora_A.default.weight.data = first_adapter(config, f"{name}.lora_a", layer.in_features)
    paper = tuned_by_the_paper(config, model, load_llama(config.model.pretrained))

    gradients = {}
    for name, (_, weight) in layers.items():
        a, b = (paper.gradients[f"base_model.model.{weight.hf_name[:-7]}.lora_{x}.default.weight"] for x in "AB")
        if weight.rope_head_dim:
            b = b.unflatten(0, (-1, 2, weight.rope_head_dim // 2)).transpose(1, 2).flatten(0, 2)
        gradients |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
    paper.gradients = gradients
    for outcome in train_each([values, values | OFFLOAD | ONE_AT_A_TIME], 2):
        assert_matches_in_fp32(outcome, paper, LORA["training.max_norm"])


def test_packed_pairs_train_as_they_do_apart(job, paper):
    packed = {"data.packing": True, "training.seq_len": 512, "training.global_batch_size": 1}
    (outcome,) = train_each([job | FP32 | ONE_AT_A_TIME | packed])
    assert_matches_in_fp32(outcome, paper)


def test_bf16_and_the_kernels(job, paper, accelerator):
    pytest.importorskip("triton")
    one_step = job | {"training.steps": 1}
    runs = [STOCK | REFERENCE, OFFLOAD | REFERENCE, OFFLOAD | TRITON]
    stock, fast, on_twins = train_each([one_step | more for more in runs], 1, accelerator())
    assert_matches_in_bf16(fast, stock)
    assert relative_error(on_twins.gradients, paper.gradients) <= 1.1 * relative_error(fast.gradients, paper.gradients)
    assert fast.losses == on_twins.losses == pytest.approx([math.log(2)], rel=1e-6), "the reference is the same model"


def test_the_device_peak_is_planned_and_near_to_plain_fine_tunings(job, tracer, tmp_path):
    values = job | OFFLOAD | {"model.pretrained": str(save_llama(tmp_path, vocab_size=4096))}
    plain = values | {"training.dataset": "sft", "data.columns": ["completion=chosen"], "dpo.beta": None}
    (peak,), (plain_peak,) = (measured_device_peaks(each, 1, "sim") for each in (values, plain))
    assert peak == pytest.approx(plain_peak, rel=0.1)
    assert make_plan(tracer, workload(values), machine()).device.peak_bytes == pytest.approx(peak, rel=0.02)

"""transformers' own modules under our engine train as they do in transformers."""

import pytest

from benchmarks.tiny_models import load_model, save_tiny_model
from tests.support.adapters import LORA, QLORA
from tests.support.exhaustive import fewer_steps, if_exhaustive
from tests.support.hf_models import save_tokenizer
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.preferences import preference_data, tuned_by_the_paper
from tests.support.ranks import on_ranks
from tests.support.settings import KEEP_ATTENTION, accumulating, keep_layers, recompute, replicate
from tests.support.training import (
    FP32,
    OFFLOAD,
    REFERENCE,
    STOCK,
    assert_matches_in_bf16,
    assert_matches_in_fp32,
    relative_error,
    tiny_config,
    tiny_trainer,
    train_each,
)
from tests.support.transformers_models import folder_of, packed, run_of, trained_by_transformers
from torchtitan_ext.planner.plan import make_plan

MOST_WANTED = [
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4_moe",
    "gemma4",
    "gpt_oss",
    "mistral3",
    "deepseek_v3",
    "nemotron_h",
    "lfm2",
]
OTHERS = [
    "gpt2",
    "qwen3_moe",
    "granitemoe",
    "phi3",
    "gemma2",
    "olmo3",
    "cohere2",
    "glm4_moe",
    "mixtral",
    "gpt_neox",
    "ministral3",
    "falcon",
]


@pytest.mark.parametrize("model_type", MOST_WANTED + OTHERS)
@pytest.mark.exhaustive_cases(*OTHERS[1:])
def test_packed_examples_train_as_they_do_one_at_a_time(model_type, accelerator):
    values = run_of(model_type) | FP32 | OFFLOAD | packed() | fewer_steps(2)
    expected = trained_by_transformers(values)
    assert_matches_in_fp32(train_each([values], 1, accelerator())[0], expected)
    assert_matches_in_fp32(train_each([values], 2)[0], expected)


def test_every_route_and_level_of_offload_gives_the_same(tmp_path, accelerator):
    values = run_of("gemma4") | FP32 | fewer_steps(2)
    ways = [
        {"activation_checkpoint.mode": "none", "training.local_batch_size": 2},
        STOCK | recompute("2"),
        OFFLOAD | KEEP_ATTENTION | keep_layers(1) | {"offload.resident_layers": 1, "offload.disk_path": str(tmp_path)},
        *if_exhaustive(recompute("op"), OFFLOAD | recompute("op") | {"offload.weights": False}),
    ]
    expected = trained_by_transformers(values)
    for outcome in train_each([values | way for way in ways], 1, accelerator()):
        assert_matches_in_fp32(outcome, expected)
    assert_matches_in_fp32(train_each([values | replicate(2) | OFFLOAD], 4)[0], expected)


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "gemma4", "gpt_oss"])
@pytest.mark.exhaustive_cases("gpt_oss")
def test_in_bf16_the_fast_engine_matches_the_stock_one(model_type):
    values = run_of(model_type) | packed() | {"training.steps": 1}
    stock, fast = train_each([values | STOCK, values | OFFLOAD])
    assert_matches_in_bf16(fast, stock)


def test_on_the_twins_bf16_is_no_further_from_fp32_than_on_transformers_own_code(accelerator):
    values = run_of("phi3") | packed() | OFFLOAD | {"training.steps": 1}
    exact, own, fused = train_each([values | FP32 | REFERENCE, values | REFERENCE, values], 1, accelerator())
    assert relative_error(fused.gradients, exact.gradients) <= 1.1 * relative_error(own.gradients, exact.gradients)


def test_a_llama_gives_the_same_losses_either_way(accelerator):
    values = run_of("llama") | FP32 | OFFLOAD | packed() | fewer_steps(3)
    native = values | {"model.implementation": "native"}
    theirs, ours = train_each([values, native], 1, accelerator())
    assert relative_error(theirs.losses, ours.losses) < 1e-5 and relative_error(theirs.norms, ours.norms) < 1e-5
    assert "layers.0.attention.wq.weight" in ours.weights and "layers.0.self_attn.q_proj.weight" in theirs.weights


def test_adapters_train_alike_on_every_way_to_hold_the_base(tmp_path, accelerator):
    values = run_of("qwen3_5") | FP32 | packed() | fewer_steps(2)
    on_disk = OFFLOAD | {"offload.frozen": "disk", "offload.disk_path": str(tmp_path)}
    plain = REFERENCE | {"activation_checkpoint.mode": "none"}
    runs = [values | method | way for method in (LORA, QLORA) for way in (plain, on_disk)]
    lora, lora_on_disk, qlora, qlora_on_disk = train_each(runs, 1, accelerator())
    assert_matches_in_fp32(lora_on_disk, lora, LORA["training.max_norm"])
    assert_matches_in_fp32(qlora_on_disk, qlora, LORA["training.max_norm"])
    assert 0 < abs(qlora.losses[0] / lora.losses[0] - 1) < 0.02
    assert {"layers.0.linear_attn.in_proj_qkv.lora_a", "layers.1.self_attn.o_proj.lora_b"} < lora.weights.keys()


def test_dpo_follows_the_paper(tmp_path):
    values = run_of("lfm2") | FP32 | OFFLOAD | preference_data(tmp_path) | {"training.steps": 2}
    model, reference = (load_model(folder_of("lfm2")) for _ in range(2))
    ours, expected = train_each([values])[0], tuned_by_the_paper(tiny_config(values), model, reference)
    assert relative_error(ours.losses, expected.losses) < 1e-5 and relative_error(ours.norms, expected.norms) < 1e-5


def test_recomputation_draws_the_models_own_dropout_again(tmp_path, accelerator):
    folder = save_tokenizer(save_tiny_model("gpt2", tmp_path, attn_pdrop=0.2, resid_pdrop=0.2, embd_pdrop=0.2))
    values = run_of("gpt2") | FP32 | {"training.steps": 1, "training.local_batch_size": 4}
    dropping = values | {"model.pretrained": str(folder)}
    runs = [values, dropping, dropping | {"activation_checkpoint.mode": "none"}]
    without, recomputed, kept = train_each(runs, 1, accelerator())
    assert_matches_in_fp32(recomputed, kept)
    assert recomputed.losses != without.losses


def _fused_classes(values):
    with tiny_trainer(values) as trainer:
        modules = trainer.run.built.model.layers[1].named_modules()
        return {name: type(module).__mro__[1].__name__ for name, module in modules}


def test_the_twins_go_under_the_modules_that_compute_the_same(accelerator):
    ((found),) = on_ranks(1, _fused_classes, run_of("qwen3_5"), device=accelerator())
    assert (found["mlp"], found["self_attn.q_proj"]) == ("FusedMLP", "FusedLinear")
    assert found["input_layernorm"] == found["self_attn.k_norm"] == "FusedNorm"


@pytest.mark.parametrize(
    ("model_type", "values"),
    [
        ("gemma4", OFFLOAD | accumulating(5)),
        ("qwen3_moe", QLORA | OFFLOAD),
        ("lfm2", {}),
        pytest.param("gpt_oss", LORA | OFFLOAD | accumulating(2), marks=pytest.mark.exhaustive),
    ],
)
def test_it_is_planned(model_type, values, tracer, tmp_path):
    pattern = {"num_hidden_layers": 10, "layer_types": ["conv", "full_attention"] * 5}  # which is extrapolated
    folder = (
        save_tokenizer(save_tiny_model("lfm2", tmp_path, **pattern)) if model_type == "lfm2" else folder_of(model_type)
    )
    values = run_of(model_type) | {"model.pretrained": str(folder)} | values
    work = workload(values)
    predicted = make_plan(tracer, work, machine()).device.peak_bytes
    assert predicted == pytest.approx(measured_device_peaks(values, 1, "sim")[0], rel=0.01)
    assert work.floor.device < predicted

"""Mixtures of experts train as they do in transformers and PEFT."""

import sys
from unittest.mock import patch

import pytest
import torch

from benchmarks.every_model import one_example_at_a_time
from tests.support.adapters import LORA, QLORA
from tests.support.exhaustive import if_exhaustive
from tests.support.mixtures import EXPERTS, mixture, trained_by_peft, with_an_adapter_of_pefts
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.ranks import on_ranks
from tests.support.settings import KEEP_ATTENTION, accumulating, recompute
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
    tiny_trainer,
    train_each,
    whole_batches,
)
from tests.support.transformers_models import packed, run_of, trained_by_transformers
from torchtitan_ext.errors import UserError
from torchtitan_ext.nn.attention import example_spans
from torchtitan_ext.planner.plan import make_plan

TYPES = ["qwen3_moe", "gpt_oss", "deepseek_v3", "gemma4_text", "qwen3_5_moe", "mixtral"]
NO_RECOMPUTE = {"activation_checkpoint.mode": "none"}


@pytest.mark.parametrize("model_type", TYPES)
@pytest.mark.exhaustive_cases(*TYPES[2:])
def test_in_full_and_with_adapters_on_one_rank_and_three_and_on_both_backends(model_type, accelerator):
    full, adapted = (values | FP32 | OFFLOAD for values in (mixture(model_type), with_an_adapter_of_pefts(model_type)))
    by_transformers, by_peft = trained_by_transformers(full), trained_by_peft(adapted)
    for ranks in (1, 3):
        runs = [values | backend for values in (full, adapted) for backend in ({}, REFERENCE)]
        outcomes = train_each(runs, ranks, accelerator(ranks))
        for outcome in outcomes[:2]:
            assert_matches_in_fp32(outcome, by_transformers)
        for outcome in outcomes[2:]:
            assert_matches_in_fp32(outcome, by_peft, LORA["training.max_norm"])
        assert outcomes[0].figures[0]["idle_experts"] == pytest.approx(2 / EXPERTS, abs=0.1)

    # AdamW decays an expert that got no token.
    name = next(name for name in reversed(by_transformers.weights) if name.endswith(".experts.down_proj.weight"))
    ours, theirs = (each.weights[name].chunk(EXPERTS)[-1] for each in (outcomes[0], by_transformers))
    assert not by_transformers.gradients[name].chunk(EXPERTS)[-1].any()
    assert relative_error(ours, theirs) < 1e-6


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 3])
def test_the_triton_kernels_themselves_train_it(ranks, accelerator):
    short = FP32 | OFFLOAD | {"training.steps": 1, "training.seq_len": 16}
    full, adapted = mixture("gpt_oss") | short, with_an_adapter_of_pefts("qwen3_moe") | short
    outcomes = train_each([full | TRITON, adapted | TRITON], ranks, accelerator(ranks))
    assert_matches_in_fp32(outcomes[0], trained_by_transformers(full))
    assert_matches_in_fp32(outcomes[1], trained_by_peft(adapted), LORA["training.max_norm"])


def test_every_way_to_hold_the_state_gives_the_same(tmp_path, accelerator):
    values = mixture("qwen3_moe") | FP32 | {"training.steps": 3}
    disk = {"offload.disk_path": str(tmp_path)}
    ways = [NO_RECOMPUTE, STOCK, OFFLOAD | disk | KEEP_ATTENTION, *if_exhaustive(recompute("op"))]
    expected = trained_by_transformers(values)
    for outcome in train_each([values | way for way in ways], 1, accelerator()):
        assert_matches_in_fp32(outcome, expected)


def test_in_bf16_the_fast_engine_matches_the_stock_one_with_any_update(accelerator):
    values = mixture("gpt_oss") | {"training.steps": 1}
    router = QLORA | {"lora.modules_to_save": ["router", "input_layernorm"]}  # trained beside codes, which FSDP leaves
    stock, fast, stock_qlora, fast_qlora = train_each(
        [values | m | way for m in ({}, router) for way in (STOCK, OFFLOAD)]
    )
    assert_matches_in_bf16(fast, stock)
    assert_matches_in_bf16(fast_qlora, stock_qlora)
    longer = values | OFFLOAD | {"training.steps": 3}
    longer |= {"optimizer.lr": 3e-3}  # three steps then move the weights by several times the bound
    ways = [{"offload.update": "after_backward"}, {"offload.update": "during_backward"}, {"optimizer.state": "compact"}]
    exact, early, compact = train_each([longer | way for way in ways], 1, accelerator())
    assert relative_error(early.losses, exact.losses) < 3e-3 and relative_error(compact.losses, exact.losses) < 3e-3
    assert max(relative_error(each.weights, exact.weights) for each in (early, compact)) < 1e-2


def _gradients_that_autograd_makes(values):
    from torchtitan_ext.engine.fast.gradient_sums import ParameterSum

    with tiny_trainer(values) as trainer, patch.object(ParameterSum, "add", autospec=True) as add:
        trainer.run.built.executor.forward_backward(trainer.run.feed.next_batch())
        return {call.args[0]._name for call in add.call_args_list}


def test_the_matrices_gradients_go_straight_into_their_sums(accelerator):
    (names,) = on_ranks(1, _gradients_that_autograd_makes, mixture("gpt_oss") | OFFLOAD, device=accelerator())
    assert "layers.0.mlp.router.weight" in names
    assert [name for name in names if "experts" in name or name.endswith("_proj.weight")] == []


def test_the_experts_are_adapted_by_default_at_a_rank_of_their_own():
    def adapters(values):
        return workload(mixture("deepseek_v3") | LORA | values).inventory.spec.adapters

    usual, stacks = adapters({}), {f"layers.{n}.mlp.experts.{s}" for n in (1, 2) for s in ("gate_up_proj", "down_proj")}
    assert {usual[name].rank for name in stacks} == {2} and usual["layers.1.self_attn.o_proj"].rank == 4
    assert len({each.scale for each in usual.values()}) == 1
    assert {each.rank for each in adapters({"lora.targets": ["experts"], "lora.expert_rank": 5}).values()} == {5}
    assert (
        adapters({"lora.targets": ["experts"]}).keys()
        == stacks
        < adapters({"lora.targets": ["up_proj", "down_proj"]}).keys()
    )
    assert stacks.isdisjoint(adapters({"lora.targets": ["self_attn"]}))


COEFFICIENT = 0.5


def _balancing_loss(model, batch):
    """transformers' own function, on the routers' logits for each sequence's examples."""
    loss_of, losses = sys.modules[type(model).__module__].load_balancing_loss_func, []
    for inputs, labels, positions in zip(batch.inputs, batch.labels, batch.positions, strict=True):
        examples = (inputs[None, start:stop] for _, start, stop in example_spans(positions[None]))
        by_example = [model(input_ids=each, output_router_logits=True).router_logits for each in examples]
        if not (labels >= 0).any():  # an epoch's last batch is filled up with such sequences
            losses.append(torch.zeros(()))
            continue
        tokens = int((labels >= 0).nonzero().max()) + 1
        losses.append(loss_of(tuple(torch.cat(each)[:tokens] for each in zip(*by_example, strict=True)), EXPERTS, 2))
    return torch.stack(losses).mean()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "qwen3_5_moe", "gpt_oss", "granitemoe", "qwen4_moe"])
@pytest.mark.exhaustive_cases("qwen3_5_moe", "gpt_oss", "granitemoe", "qwen4_moe")
def test_the_balancing_loss_is_transformers_whatever_the_batch_is_cut_into(model_type, accelerator):
    values = run_of(model_type) | FP32 | packed() | {"training.steps": 2, "moe.aux_loss_coef": COEFFICIENT}
    balancing = []

    def loss_of(model, batch):
        balancing.append(_balancing_loss(model, batch))
        return one_example_at_a_time(model, batch) + COEFFICIENT * balancing[-1]

    expected = trained_by_transformers(values, loss_of)
    assert (whole_batches(tiny_config(values))[0].labels[:, -1] < 0).any(), "there must be padding"
    ways = [OFFLOAD, NO_RECOMPUTE | {"training.local_batch_size": 4}, OFFLOAD | recompute("op") | KEEP_ATTENTION]
    outcomes = train_each([values | way for way in ways], 1, accelerator()) + train_each([values], 2)
    for outcome in outcomes:
        reported = [figures["aux_loss"] for figures in outcome.figures]
        assert reported == pytest.approx([each.item() for each in balancing], rel=1e-5)
        outcome.losses = [loss + COEFFICIENT * each for loss, each in zip(outcome.losses, reported, strict=True)]
        assert_matches_in_fp32(outcome, expected)


def _refusal(values):
    with pytest.raises(UserError) as refusal, tiny_trainer(values):
        pass
    return str(refusal.value)


@pytest.mark.parametrize("values", [lambda: {}, lambda: mixture("deepseek_v3")], ids=["dense", "sigmoid"])
def test_a_model_with_no_balancing_loss_refuses_its_weight(values):
    assert (
        "does not have for this model. Remove the key"
        in on_ranks(1, _refusal, values() | {"moe.aux_loss_coef": 0.1})[0]
    )


def _figures_and_choices(values):
    chosen = []
    with tiny_trainer(values) as trainer:
        for block in trainer.run.built.model.layers:
            block.mlp.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].flatten()))
        return trainer.step().figures, [each.bincount(minlength=EXPERTS) for each in chosen]


def test_the_metrics_show_the_busiest_expert_and_the_idle_ones():
    ((figures, loads),) = on_ranks(1, _figures_and_choices, mixture("qwen3_moe") | NO_RECOMPUTE)
    loads = torch.stack(loads).double()
    assert len(loads) == 2 * 3
    expected = {"busiest_expert": (loads.amax(1) / loads.mean(1)).mean(), "idle_experts": (loads == 0).double().mean()}
    assert figures == pytest.approx({name: value.item() for name, value in expected.items()})


@pytest.mark.parametrize("values", [OFFLOAD | {"moe.aux_loss_coef": 0.1}, QLORA | OFFLOAD], ids=["full", "QLoRA"])
def test_the_planned_peak_holds_for_any_routing(values, tracer):
    values = accumulating(2) | values
    even = run_of("qwen3_moe") | values
    for run in (mixture("qwen3_moe") | values, even):
        predicted = make_plan(tracer, workload(run), machine()).device.peak_bytes
        assert predicted == pytest.approx(measured_device_peaks(run, 1, "sim")[0], rel=0.01)

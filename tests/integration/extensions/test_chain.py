"""A family with a chain of its own: on each route and layout, planned, resumed, and generating."""

import functools
from dataclasses import replace

import pytest
import torch

from tests.support import relay_family
from tests.support.adapters import LORA, SIZES
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.ranks import on_ranks
from tests.support.runs import STEPS, final_state, run
from tests.support.settings import EARLY, KEEP_ATTENTION, TIED, pipeline, recompute
from tests.support.training import (
    FP32,
    OFFLOAD,
    STOCK,
    assert_matches_in_bf16,
    assert_matches_in_fp32,
    tiny_config,
    train,
    train_each,
    train_plainly,
    whole_batches,
)
from torchtitan_ext.distributed.shard import Box
from torchtitan_ext.engine.routes import Direct
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import Extension
from torchtitan_ext.inference.generation import generate_tokens
from torchtitan_ext.models.chain import HIDDEN, Chain
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.rope import rope_angles
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.planner.plan import make_plan

RELAY = f"{relay_family.__name__}:Relay"
FAMILY = SIZES | {"job.extensions": [RELAY], "model.name": "relay", "model.flavor": "small", "model.n_layers": 4}
FAMILY |= {"training.global_batch_size": 8, "training.local_batch_size": 2, "training.steps": 3}
ONE_BY_ONE = {"offload.max_micro_batches": 1}


def test_context_parallel_is_refused_for_a_block_that_may_mix_tokens_in_its_own_way():
    with pytest.raises(UserError, match=r"`CausalAttention`, and .*Mixture has none"):
        train(FAMILY | {"parallelism.context_parallel_degree": 2}, 2)


def plain(values):
    args = workload(values).model
    model, random = relay_family.RelayFamily().module(args), RandomWeights(args, 0)
    for name, parameter in model.named_parameters():
        parameter.data = random.read(name, Box.whole(parameter.shape))
    return model


def by_hand(model, tokens):
    """The logits and each mixture's figure, with no unit and no bundle."""
    rope, loads = rope_angles(model.args, tokens.shape[1]), []
    x, memory = model.layers[0](model.tok_embeddings(tokens), rope, None)
    for layer, block in list(enumerate(model.layers))[1:]:
        if layer % 2:
            x, load = block(x, memory, *[model.hints(tokens)] * (layer == 1))
            loads.append(load)
        else:
            x = block(x, rope, None)
    return model.output(model.norm(x)), loads


@functools.cache
def oracle(is_tied=False):
    values = FAMILY | FP32 | (TIED if is_tied else {})
    model = plain(values)
    return train_plainly(tiny_config(values), model, lambda batch: by_hand(model, batch.inputs)[0])


def first_steps_load(micro_batch_size):
    model, batch = plain(FAMILY), whole_batches(tiny_config(FAMILY))[0]
    return torch.tensor([by_hand(model, rows)[1] for rows in batch.inputs.split(micro_batch_size)]).mean().item()


SINGLES = {"training.local_batch_size": 1}  # two ranks then have more micro-batches than stay on the device
RUNS = {
    1: [
        {"training.local_batch_size": 4} | recompute("full"),
        OFFLOAD | recompute("full"),
        OFFLOAD | KEEP_ATTENTION | {"offload.max_micro_batches": 3},
    ],
    2: [
        OFFLOAD | recompute("2") | SINGLES | {"offload.resident_layers": 1},
        OFFLOAD | ONE_BY_ONE | {"parallelism.fsdp_reshard_after_forward": "always"},
        STOCK | {"training.local_batch_size": 4},
    ],
}


@pytest.mark.parametrize("ranks", RUNS)
def test_it_matches_plain_autograd(ranks, accelerator):
    runs = [FAMILY | FP32 | values for values in RUNS[ranks]]
    for values, outcome in zip(runs, train_each(runs, ranks, accelerator(ranks)), strict=True):
        assert_matches_in_fp32(outcome, oracle())
        assert outcome.figures[0] == {"busiest": pytest.approx(first_steps_load(values["training.local_batch_size"]))}


def test_it_matches_with_a_tied_head_and_through_pipelines():
    values = FAMILY | FP32 | {"training.local_batch_size": 4}
    validated = values | {"validation.enable": True, "validation.steps": 1, "validation.local_batch_size": 2}
    runs = [values | TIED | OFFLOAD, values | pipeline("1F1B") | OFFLOAD, validated | pipeline("Interleaved1F1B")]
    (tied, piped, interleaved), alone = train_each(runs, 2), train(validated)
    assert_matches_in_fp32(tied, oracle(is_tied=True))
    assert_matches_in_fp32(piped, oracle())
    assert piped.figures[0] == {"busiest": pytest.approx(first_steps_load(2))}
    assert_matches_in_fp32(interleaved, alone)
    assert interleaved.val_loss == pytest.approx(alone.val_loss, rel=1e-5)


def test_in_bf16_it_matches_the_stock_engine_in_full_and_with_adapters():
    runs = [FAMILY | method | way for method in ({}, LORA) for way in (STOCK, OFFLOAD | recompute("full"))]
    stock, fast, stock_lora, fast_lora, early = train_each([*runs, FAMILY | EARLY])
    for ours, theirs in ((fast, stock), (fast_lora, stock_lora), (early, stock)):
        assert_matches_in_bf16(ours, theirs)


@pytest.mark.parametrize(
    ("ranks", "values"),
    [(1, recompute("full")), (1, OFFLOAD | recompute("full")), (2, OFFLOAD | recompute("2"))],
    ids=["on the device", "layer-major", "two ranks"],
)
def test_it_is_planned(ranks, values, tracer):
    values = FAMILY | values | {"model.n_layers": 5}
    work = workload(values, ranks)
    predicted = make_plan(tracer, work, machine(ranks)).device.peak_bytes
    assert predicted == pytest.approx(max(measured_device_peaks(values, ranks, "sim")), rel=0.02)
    assert work.floor.device < predicted


def test_only_the_experts_that_a_token_uses_count_as_its_arithmetic():
    work = workload(FAMILY)
    spec, unused = work.inventory.spec, 2 * (relay_family.EXPERTS - relay_family.TOP) * 48 * 48
    dense = spec.with_parameters(replace(each, used_per_token=None) for each in spec.parameters.values())
    assert dense.flops_per_token(32) - spec.flops_per_token(32) == 6 * unused
    assert work.inventory.matrix_numel - work.inventory.active_numel == unused
    assert [sizes.ffn_dim for sizes in relay_family.RelayFamily().kernel_sizes(work.model, 1, 1)] == [200, 100]


def _run(folder, values, stop_after=None):
    run(folder, values, stop_after)


def test_it_saves_and_resumes_under_another_layout(tmp_path):
    values = FAMILY | FP32 | OFFLOAD | {"training.global_batch_size": 4, "training.steps": STEPS}
    on_ranks(1, _run, tmp_path / "unbroken", values)
    on_ranks(2, _run, tmp_path / "resumed", values, 1)
    on_ranks(1, _run, tmp_path / "resumed", values)
    resumed, unbroken = final_state(tmp_path / "resumed"), final_state(tmp_path / "unbroken")
    assert {"hints.0.weight", "layers.1.experts.stack"} < resumed.keys()
    torch.testing.assert_close(resumed, unbroken, rtol=1e-4, atol=1e-5)


def test_generation_follows_the_chain():
    model, tokens = plain(FAMILY), [5, 9, 200]
    for _ in range(6):
        tokens.append(int(by_hand(model, torch.tensor([tokens]))[0][0, -1].argmax()))
    ours = generate_tokens(model, torch.device("cpu"), tokens[:3], max_new_tokens=6, vocab_size=300, stop_ids=())
    assert list(ours) == tokens[3:]


class HiddenOnly(Direct):
    def run(self, unit, hidden):
        return unit.compute(hidden, self._batch)


class OwnRoute(Extension):
    def contribute(self, policies, job):
        policies.route.claim(self, HiddenOnly)


def test_a_route_that_carries_only_the_hidden_state_is_refused():
    with pytest.raises(UserError, match=r"block 0 shares tensors.*`propagate`"):
        train(FAMILY | {"job.extensions": [RELAY, f"{__name__}:OwnRoute"]})


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda units: units[:2] + units[3:], "block 1 reads 'hint', which no earlier unit writes"),
        (lambda units: units[:-2] + units[-1:], "its blocks must have the layers 0 to 3"),
        (lambda units: units[1:], "the first unit must write 'hidden'"),
        (lambda units: units[:-1], "the last unit, and no other, must turn 'hidden' into 'logits'"),
        (lambda units: units[:3] + units[2:], "two units have one name"),
        (lambda units: [*units[:2], replace(units[2], reads=(HIDDEN,)), *units[3:]], "hints must both read and write"),
    ],
)
def test_units_that_are_no_chain_are_refused(spoil, problem):
    args = workload(FAMILY).model
    with pytest.raises(UserError, match=problem):
        Chain(spoil(list(plain_spec(args).chain.units))).check(args)

"""The gated delta rule and its convolution, against transformers' own functions on one example at a time."""

import inspect
import json
import subprocess
import sys
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch

from tests.support import REPOSITORY
from torchtitan_ext.kernels.delta_workspace import chunk_budget, chunks_in, groups_within
from torchtitan_ext.kernels.twins import TWINS, wanted_twins
from torchtitan_ext.models.transformers.build import without_fla
from torchtitan_ext.nn import delta_rule
from torchtitan_ext.nn.attention import example_spans
from torchtitan_ext.nn.short_conv import short_conv

TOKENS = 300
PACKED = torch.stack([torch.cat(list(map(torch.arange, lengths))) for lengths in [(1, 2, 297), (64, 65, 171)]])


def of_transformers(name):
    with without_fla():
        from transformers.models.qwen3_5 import modeling_qwen3_5
    return inspect.unwrap(getattr(modeling_qwen3_5, name))


def their_delta_rule(*inputs):
    return of_transformers("torch_chunk_gated_delta_rule")(*inputs, use_qk_l2norm_in_kernel=True)[0]


def one_at_a_time(function, inputs, positions):
    spans = [(slice(None), 0, TOKENS)] if positions is None else example_spans(positions)
    outputs = [function(*(x[rows, start:stop] for x in inputs)).flatten(0, 1) for rows, start, stop in spans]
    return torch.cat(outputs).unflatten(0, (2, TOKENS))


def delta_inputs():
    torch.manual_seed(0)
    q, k, v = torch.randn(2, TOKENS, 2, 12), torch.randn(2, TOKENS, 2, 12), torch.randn(2, TOKENS, 6, 10)
    log_decay = -torch.rand(2, TOKENS, 6) * torch.logspace(-3, 0, 6)  # from heads that remember to those that forget
    return [x.requires_grad_() for x in (q, k, v, log_decay, torch.rand(2, TOKENS, 6))]


def assert_same_with_gradients(ours, theirs, inputs):
    grad = torch.randn_like(ours)
    for found, expected in zip(
        *((out, *torch.autograd.grad(out, inputs, grad)) for out in (ours, theirs)), strict=True
    ):
        assert (found - expected).norm() <= 1e-5 * expected.norm()


@pytest.mark.parametrize("positions", [PACKED, None], ids=["packed", "whole rows"])
def test_the_delta_rule_is_transformers_on_each_example(positions):
    inputs = delta_inputs()
    with patch.object(delta_rule, "PIECE_TOKENS", 128):  # so that a state and its gradient pass between pieces
        ours = delta_rule.gated_delta_rule(*inputs, positions)
        assert_same_with_gradients(ours, one_at_a_time(their_delta_rule, inputs, positions), inputs)


@pytest.mark.parametrize("positions", [PACKED, None], ids=["packed", "whole rows"])
def test_the_convolution_is_transformers_on_each_example(positions):
    torch.manual_seed(0)
    x, weight = torch.randn(2, TOKENS, 7, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    theirs = one_at_a_time(lambda x: of_transformers("causal_conv1d_fn")(x.mT, weight, None, "silu").mT, [x], positions)
    assert_same_with_gradients(short_conv(x, weight, positions), theirs, [x, weight])


def test_one_examples_nan_reaches_no_other():
    inputs, is_poisoned = [x.detach() for x in delta_inputs()], torch.zeros(2, TOKENS, dtype=torch.bool)
    is_poisoned[1, 64:129] = True
    for x in inputs:
        x[is_poisoned] = torch.nan
    for out in (delta_rule.gated_delta_rule(*inputs, PACKED), short_conv(inputs[3], torch.ones(6, 4), PACKED)):
        assert torch.equal(out.flatten(2).isnan().any(-1), is_poisoned)


@pytest.mark.parametrize(("length", "calls"), [(4096, 1), (513, 1), (100, 2), (12, 5)])
def test_short_examples_take_several_calls_within_the_budget(length, calls):
    starts, budget = (*range(0, 4096, length), 4096), chunk_budget(1, 4096)
    groups = list(groups_within(budget, starts))
    assert len(groups) == calls
    assert [example for group in groups for example in pairwise(group)] == list(pairwise(starts))
    assert all(sum(chunks_in(stop - start) for start, stop in pairwise(group)) <= budget for group in groups)


def test_flas_kernels_are_wanted_only_by_a_model_that_has_the_layer_and_only_where_they_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "gated_delta_rule" in wanted_twins("auto", "cuda", TWINS)
    assert "gated_delta_rule" not in wanted_twins("auto", "cuda") + wanted_twins("triton", "cpu", TWINS)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "gated_delta_rule" not in wanted_twins("triton", "cuda", TWINS)


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="fla-core is installed only there")
def test_flas_source_computes_the_reference_as_we_call_it():
    command = [sys.executable, "-m", "tests.support.interpreted_fla", "float32", "32"]
    errors = json.loads(subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout)
    assert len(errors) == 6 and all(0 < error < 1e-5 for error in errors.values()), errors

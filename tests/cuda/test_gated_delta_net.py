"""fla's kernels under blocks of Qwen3.5-27B's widths. Compiling them takes minutes, until Triton's cache has them."""

import json
from unittest.mock import patch

import pytest
import torch

from tests import stubcuda
from tests.support.planning import workload
from tests.support.settings import recompute
from tests.support.stub_runs import observe_at_real_size, on_cards, write_examples
from tests.support.training import OFFLOAD, REFERENCE, TINY
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.kernels.delta_rule import _chunked_delta_rule, _chunked_delta_rule_backward
from torchtitan_ext.kernels.delta_workspace import DeltaWorkspace
from torchtitan_ext.kernels.twins import DELTA_NET_TWINS, using_twins
from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.models.transformers.published import published_config
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.nn.delta_rule import gated_delta_rule
from torchtitan_ext.nn.short_conv import short_conv
from torchtitan_ext.planner.machine import GPU, Machine
from torchtitan_ext.planner.plan import make_plan
from torchtitan_ext.training import sources

CARD, TOKENS = "RTX 4090", 4096
compiles_fla = pytest.mark.exhaustive


def _inputs():
    qkv = torch.empty(1, TOKENS, 80 * 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    log_decay = torch.empty(1, TOKENS, 48, device="cuda", requires_grad=True)
    return qkv, log_decay, log_decay.detach().bfloat16().requires_grad_()


def _heads(qkv):
    return qkv.unflatten(-1, (80, 128)).split([16, 16, 48], dim=2)


def _kernels_and_counters_of_a_new_packing():
    import triton

    (qkv, *gates), launched = _inputs(), []
    weight = torch.empty(80 * 128, 4, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def forward_and_backward(length):
        positions = torch.arange(TOKENS).unsqueeze(0) % length
        out = gated_delta_rule(*_heads(short_conv(qkv, weight, positions)), *gates, positions)
        torch.autograd.grad(out, (qkv, weight, *gates), out)

    with using_twins(DELTA_NET_TWINS, qkv.device):
        forward_and_backward(1000)  # which compiles and tunes
        triton.knobs.runtime.launch_enter_hook.add(lambda launch: launched.append(launch.get()["name"]))
        stubcuda.reset_counters()
        forward_and_backward(700)
    return launched, stubcuda.counters()


@compiles_fla
def test_flas_kernels_launch_forward_and_backward_and_the_host_never_waits():
    launched, counters = on_cards(CARD, _kernels_and_counters_of_a_new_packing)
    assert any(name.startswith("chunk_gated_delta_rule_fwd") for name in launched)
    assert any(name.startswith("chunk_gated_delta_rule_bwd") for name in launched)
    assert counters.waits == counters.bytes_to_host == counters.pageable_copies == counters.matmuls == 0
    assert counters.launches <= 40


def _workspaces(lengths):
    def beyond_results(operator, *arguments):
        operator(*arguments)  # tuning has a buffer of its own
        torch.cuda.reset_peak_memory_stats()
        results = operator(*arguments)
        return results, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    qkv, log_decay, beta = (x.detach() for x in _inputs())
    heads, found = _heads(qkv), []
    for length in lengths:
        positions = torch.arange(TOKENS).unsqueeze(0) % length
        (out, sums, inverses), forward = beyond_results(_chunked_delta_rule, *heads, log_decay, beta, positions)
        found.append(
            (forward, beyond_results(_chunked_delta_rule_backward, *heads, sums, beta, inverses, out, positions)[1])
        )
    return found


@compiles_fla
def test_the_workspace_is_as_planned_and_no_larger_for_short_examples():
    workspace = DeltaWorkspace(1, TOKENS, 16, 128, 48, 128)
    full_budget, *others = on_cards(CARD, _workspaces, [513, TOKENS, 100, 12])
    for direction, planned in enumerate([workspace.forward_bytes(), workspace.backward_bytes()]):
        assert 0.99 * full_budget[direction] <= planned <= 1.03 * full_budget[direction]
        assert all(each[direction] <= planned for each in others)


LORA = {"lora.enable": True}
# The settings, and the examples' lengths.
CASES = {
    "full": (OFFLOAD, None),
    "LoRA, short examples": (LORA | OFFLOAD, (12, 40, 90)),
    "QLoRA, long examples, per op": (LORA | OFFLOAD | {"lora.quantize_base": "nf4"} | recompute("op"), (3000,)),
    "nothing recomputed": (LORA | OFFLOAD | {"activation_checkpoint.mode": "none"}, (300, 700)),
    "reference kernels": (LORA | OFFLOAD | REFERENCE, None),
}


def _observe_with_no_weights(values):
    with patch.object(sources, "starting_weights", lambda model, checkpoint, args, seed: RandomWeights(args, seed)):
        return observe_at_real_size(values)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "reference kernels" else compiles_fla) for name in CASES]
)
def test_the_plan_has_the_allocators_peak_and_covers_what_it_reserves(name, tracer, tmp_path):
    settings, lengths = CASES[name]
    small = {"num_hidden_layers": 4, "vocab_size": 8192}  # or the loss would be every case's peak
    (tmp_path / "config.json").write_text(json.dumps(published_config("Qwen/Qwen3.5-27B") | small))
    load_tokenizer(None).save_pretrained(tmp_path)
    values = dict.fromkeys(TINY) | recompute("full") | settings
    values |= {"model.pretrained": str(tmp_path), "training.local_batch_size": 1, "training.seq_len": 8192}
    if lengths:
        values |= write_examples(tmp_path / "rows.jsonl", lengths * (40_000 // sum(lengths) + 1))
    plan = make_plan(tracer, workload(values), Machine(1, GPU.named(CARD), 256 * GIB))
    observed = on_cards(CARD, _observe_with_no_weights, values)

    planned, allocated = plan.device.peak_bytes, observed.allocated_bytes
    print(f"{name}: {planned / GIB:.2f} GiB planned, {planned / allocated - 1:+.2%} from the allocator's peak.")
    assert ("gated_delta_rule" in observed.twins) == (name != "reference kernels")
    assert 0.99 * allocated <= planned <= 1.03 * allocated
    assert observed.reserved_bytes - planned <= plan.device.allowance_bytes

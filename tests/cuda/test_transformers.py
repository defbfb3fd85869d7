"""transformers' modules under CUDA's own checks and allocator. The folders hold only a config.json of real widths."""

import json
from unittest.mock import patch

import pytest

from tests.support.planning import workload
from tests.support.settings import accumulating, recompute
from tests.support.stub_runs import observe_at_real_size, on_cards, write_examples
from tests.support.training import OFFLOAD, TINY
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.models.transformers.published import published_config
from torchtitan_ext.models.weights.random import RandomWeights
from torchtitan_ext.planner.machine import GPU, Machine
from torchtitan_ext.planner.plan import make_plan
from torchtitan_ext.training import run, sources

LORA = {"lora.enable": True}
QLORA = LORA | {"lora.quantize_base": "nf4"}
THREE = {"num_hidden_layers": 3, "vocab_size": 8192}  # or the loss would be every case's peak
LLAMA = THREE | {"model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8}
GEMMA = published_config("google/gemma-4-31B") | THREE
GEMMA |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
GPT_OSS = THREE | {"model_type": "gpt_oss", "num_local_experts": 8}
QWEN = published_config("Qwen/Qwen3-30B-A3B") | THREE
SIXTEEN_K = OFFLOAD | accumulating(2) | {"training.local_batch_size": 2, "training.seq_len": 4096}

CASES = {
    "in full": (LLAMA, OFFLOAD | {"training.seq_len": 8192}),
    "QLoRA, packed and accumulated": (LLAMA, QLORA | OFFLOAD | accumulating(5) | {"EXAMPLES": (60, 200)}),
    "heads too wide for flash attention": (GEMMA, QLORA | OFFLOAD | {"training.seq_len": 8192}),
    "sinks and experts": (GPT_OSS, LORA | OFFLOAD | {"training.seq_len": 8192}),
    "a mixture with QLoRA": (QWEN, QLORA | SIXTEEN_K | {"moe.aux_loss_coef": 0.001}),
    "a mixture in full": (QWEN, SIXTEEN_K | {"optimizer.state": "compact"}),
    "a mixture on Hopper": (QWEN, LORA | SIXTEEN_K),
}


def _observe(values, failed_twins):
    with (
        patch.object(sources, "starting_weights", lambda model, checkpoint, args, seed: RandomWeights(args, seed)),
        patch.object(run, "load_buffers"),
    ):
        return observe_at_real_size(values, failed_twins)


def _run_of(settings, values, folder):
    load_tokenizer(None).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(settings))
    values = dict.fromkeys(TINY) | recompute("full") | {"training.local_batch_size": 1} | values
    values |= {"model.pretrained": str(folder), "model.implementation": "transformers"}
    if lengths := values.pop("EXAMPLES", None):
        values |= write_examples(folder / "rows.jsonl", lengths * 200)
    return values


@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive_cases("in full", "a mixture on Hopper")
def test_the_plan_has_the_allocators_peak(name, tracer, tmp_path):
    values, card = _run_of(*CASES[name], tmp_path), "H100" if "Hopper" in name else "RTX 4090"
    plan = make_plan(tracer, workload(values), Machine(1, GPU.named(card), 256 * GIB))
    observed = on_cards(card, _observe, values, plan.machine.gpu.failed_twins)

    planned, allocated = plan.device.peak_bytes, observed.allocated_bytes
    print(f"{name}: {planned / GIB:.2f} GiB planned, {planned / allocated - 1:+.2%} from the allocator's peak.")
    assert 0.99 * allocated <= planned <= 1.03 * allocated
    assert observed.reserved_bytes - planned <= plan.device.allowance_bytes
    assert observed.last_step.waits == 1


def test_the_launches_do_not_grow_with_the_experts(tmp_path):
    def launches(experts):
        (folder := tmp_path / str(experts)).mkdir()
        settings, values = CASES["a mixture with QLoRA"]
        values = _run_of(settings | {"num_experts": experts}, values, folder)
        return on_cards("RTX 4090", _observe, values, ()).last_step.launches

    few, many = launches(8), launches(128)
    print(f"{few} launches with 8 experts, and {many} with 128.")
    assert 0 < few <= many <= 1.2 * few

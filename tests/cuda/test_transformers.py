"""transformers' modules under CUDA's own checks and allocator. The folders hold only a config.json of real widths."""

import json
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch

from tests.support.planning import workload
from tests.support.settings import accumulating, recompute
from tests.support.stub_runs import observe_at_real_size, on_cards, write_examples
from tests.support.training import OFFLOAD, TINY, tiny_trainer
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.kernels.twins import uses_twin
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
    "a mixture on Hopper": (QWEN, LORA | SIXTEEN_K),  # the only case that runs torch's grouped matmul
}


@contextmanager
def _without_files():
    with (
        patch.object(sources, "starting_weights", lambda model, checkpoint, args, seed: RandomWeights(args, seed)),
        patch.object(run, "load_buffers"),
    ):
        yield


def _observe(values, failed_twins):
    """Without the check at the start, the first step would choose the tiles."""
    from torchtitan_ext.kernels.triton import grouped_matmul

    with _without_files(), patch.object(grouped_matmul, "quickest", lambda problem, tiles, *_: tiles[0]):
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
@pytest.mark.exhaustive_cases("in full")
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


def _tiles_chosen(values):
    from torchtitan_ext.kernels.triton.grouped_matmul import _chosen

    with _without_files(), tiny_trainer(values, checks_twins=True) as trainer:
        at_the_start = dict(_chosen)
        trainer.step()
        return uses_twin("experts", trainer.world.device), at_the_start, dict(_chosen)


def test_the_check_at_the_start_chooses_every_tile_that_a_step_uses(tmp_path):
    settings = GPT_OSS | {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 512}
    values = _run_of(settings, QLORA | OFFLOAD | {"training.seq_len": 128}, tmp_path)
    is_used, at_the_start, after_a_step = on_cards("RTX 4090", _tiles_chosen, values)
    assert is_used and at_the_start == after_a_step != {}


def _choices_and_trials():
    from torchtitan_ext.kernels.triton import matmul_tiles

    tiles, trials = [matmul_tiles.MatmulTile(rows, 64, 64) for rows in (16, 32, 64)], []
    with patch.object(matmul_tiles, "_milliseconds", lambda run, tile: abs(tile.rows - 30)):
        problems = ["one", "one", "another"]
        return [
            matmul_tiles.quickest(p, tiles, torch.device("cuda"), partial(trials.append, p)).rows for p in problems
        ], trials


def test_the_quickest_tile_is_remembered(tmp_path):
    assert on_cards("RTX 4090", _choices_and_trials, TRITON_CACHE_DIR=str(tmp_path)) == ([32] * 3, ["one", "another"])

"""The planned peak against that of torch's CUDA allocator, on a few blocks of real widths."""

import pytest

from tests.support.planning import workload
from tests.support.settings import (
    COMPACT,
    COMPILE,
    HEAD_TILES,
    KEEP_ATTENTION,
    accumulating,
    context,
    recompute,
    replicate,
    tensor,
)
from tests.support.stub_runs import observe_at_real_size, on_cards, write_examples, write_pairs
from tests.support.training import FP32, OFFLOAD, REFERENCE, TINY
from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.planner.machine import GPU, Machine
from torchtitan_ext.planner.plan import make_plan

LLAMA_8B = dict.fromkeys(TINY) | {"model.flavor": "8B", "model.n_layers": 3, "training.local_batch_size": 1}
LLAMA_8B |= recompute("full") | {"training.seq_len": 2048}
LORA = {"lora.enable": True}
QLORA = LORA | {"lora.quantize_base": "nf4"}
PARKED = OFFLOAD | {"offload.activations": True}
FLOAT8 = {"model.converters": ["quantize.linear.float8"]}
SMALL_VOCABULARY = {"model.vocab_size": 8192}  # or the loss would be every case's peak


def tokens(seq_len, tile_tokens=None):
    return {"training.seq_len": seq_len, "training.tile_tokens": tile_tokens}


def examples(*lengths):
    return {"DATA": lambda path: write_examples(path, lengths * (40_000 // sum(lengths) + 1))}


PAIRS = {"DATA": lambda path: write_pairs(path, 64, 1000)}
LONG = QLORA | PARKED | tokens(16384, 2048)

# The card, the ranks, and the settings.
CASES = {
    "full": ("H100", 1, {}),
    "full, accumulated": ("RTX 4090", 1, OFFLOAD | accumulating(3)),
    "full, long": ("H100", 1, OFFLOAD | tokens(32768)),
    "full, nothing recomputed": ("RTX 3090", 1, OFFLOAD | tokens(8192) | {"activation_checkpoint.mode": "none"}),
    "compact, per op": ("RTX 5090", 1, COMPACT | recompute("op") | tokens(4096) | SMALL_VOCABULARY),
    "LoRA, very long, tiled": ("RTX 4090", 1, LORA | PARKED | tokens(98304, 4096)),
    "QLoRA, accumulated": ("RTX 3090", 1, QLORA | OFFLOAD | accumulating(3) | tokens(4096)),
    "attention kept": ("RTX 4090", 1, LORA | OFFLOAD | KEEP_ATTENTION | tokens(32768, 2048)),
    "short examples, tiled": ("RTX 4090", 1, LONG | examples(12, 40, 90)),
    "middling examples, tiled": ("RTX 5090", 1, LONG | examples(300, 700, 150)),
    "long examples, tiled": ("RTX 4090", 1, LONG | examples(8000)),
    "examples, accumulated": ("H100", 1, QLORA | OFFLOAD | accumulating(4, 2) | examples(60, 200)),
    "windowed": ("RTX 4090", 1, LORA | PARKED | tokens(32768, 2048) | {"model.name": "gemma3", "model.flavor": "12B"}),
    "keys not grouped": ("RTX 4090", 1, LONG | tokens(32768, 2048) | {"model.n_kv_heads": 32}),
    "narrow heads, tied": ("RTX 3090", 1, OFFLOAD | tokens(65536, 4096) | {"model.flavor": "1B"}),
    "deterministic": ("RTX 4090", 1, LONG | {"debug.deterministic": True}),
    "fp32": ("RTX 4090", 1, LORA | PARKED | FP32 | tokens(16384, 2048)),
    "no bf16": ("T4", 1, QLORA | PARKED | tokens(8192, 1024)),
    "reference kernels": ("RTX 4090", 1, LONG | REFERENCE),
    "float8": ("H100", 1, FLOAT8 | OFFLOAD | tokens(8192)),
    "compiled": ("RTX 4090", 1, LORA | OFFLOAD | COMPILE | tokens(8192)),
    "DPO": ("RTX 4090", 1, LORA | OFFLOAD | PAIRS | tokens(4096)),
    "two ranks": ("RTX 4090", 2, OFFLOAD | tokens(8192)),
    "two replicas, tiled": ("RTX 3090", 2, replicate(2) | LONG),
    "tensor parallel": ("H100", 2, tensor(2) | tokens(8192)),
    "QLoRA, tensor parallel": ("RTX 4090", 2, tensor(2) | QLORA | OFFLOAD | tokens(8192)),
    "a float8 base": ("RTX 4090", 1, LORA | FLOAT8 | OFFLOAD | tokens(8192) | SMALL_VOCABULARY),
    "the 256K config": ("RTX 4090", 1, PARKED | tokens(262144, 8192) | HEAD_TILES),
    "the 512K config": ("RTX 4090", 4, PARKED | tokens(524288, 8192) | context(4)),
    "overlapped exchanges": ("RTX 4090", 2, LONG | tokens(65536, 4096) | context(2) | HEAD_TILES | examples(900, 70)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_plan_has_the_allocators_peak_and_covers_what_it_reserves(name, tracer, tmp_path):
    card, ranks, values = CASES[name]
    values = LLAMA_8B | values
    values |= values.pop("DATA", lambda path: {})(tmp_path / "rows.jsonl")
    plan = make_plan(tracer, workload(values, ranks), Machine(ranks, GPU.named(card), 256 * GIB))
    observed = on_cards(card, observe_at_real_size, values, plan.machine.gpu.failed_twins, ranks=ranks)

    planned, allocated = plan.device.peak_bytes, observed.allocated_bytes
    beyond, allowance = observed.reserved_bytes - planned, plan.device.allowance_bytes
    print(f"{name}: {planned / GIB:.2f} GiB planned, {planned / allocated - 1:+.2%} from the allocator's peak.")
    print(f"It reserved {beyond / GIB:.2f} GiB more, and the allowance is {allowance / GIB:.2f}.")
    assert 0.99 * allocated <= planned <= 1.03 * allocated
    assert beyond <= allowance

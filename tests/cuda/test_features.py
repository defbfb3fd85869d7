"""Each feature takes two steps through CUDA's own checks, on the cards that torch or the trainer tell apart."""

import pytest

from tests.support.settings import (
    COMPACT,
    COMPILE,
    EARLY,
    HEAD_TILES,
    KEEP_ATTENTION,
    TIED,
    TILES,
    accumulating,
    context,
    pipeline,
    recompute,
    replicate,
    tensor,
)
from tests.support.stub_runs import observe_each, on_cards, write_examples, write_pairs
from tests.support.training import FP32, OFFLOAD, REFERENCE, STOCK
from torchtitan_ext.kernels.twins import COMMON_TWINS

SMALL = {"model.n_layers": 2, "training.seq_len": 64, "training.loss_chunk_tokens": 128} | accumulating(1, 4)
LORA = {"lora.enable": True}
QLORA = LORA | {"lora.quantize_base": "nf4"}
FLOAT8 = {"model.converters": ["quantize.linear.float8"]}
FLOAT8_GATHER = FLOAT8 | {"quantize.linear.float8.enable_fsdp_float8_all_gather": True}
VALIDATES_AND_SAVES = {"validation.enable": True, "validation.steps": 1, "checkpoint.enable": True}


def run(card, cases, ranks=1):
    observed = on_cards(card, observe_each, {name: SMALL | values for name, values in cases.items()}, ranks=ranks)
    for name, each in observed.items():
        assert each.last_step.matmuls >= 2 * 7, name
        assert each.unawaited_collectives == 0, name
    return observed


@pytest.fixture
def packed(tmp_path):
    return write_examples(tmp_path / "examples.jsonl", [5, 20, 9] * 40)


@pytest.mark.parametrize("card", ["RTX 3090", "RTX 4090", "H100", "RTX 5090"])
def test_every_twin_is_used_and_float8_where_the_card_has_it(card, packed):
    cases = {
        "full": {},
        "the main job": QLORA | OFFLOAD | packed | accumulating(3, 4),
        "compact": COMPACT | recompute("op"),
        "float8": FLOAT8,
        "float8 by rows": FLOAT8 | OFFLOAD | {"quantize.linear.float8.recipe_name": "rowwise"},
        "a float8 base": FLOAT8 | LORA | OFFLOAD | HEAD_TILES | {"training.seq_len": 61},
        "a bf16 base": LORA | OFFLOAD | HEAD_TILES | {"training.seq_len": 61},
    }
    observed = run(card, cases)
    assert all(each.twins == set(COMMON_TWINS) for each in observed.values())
    assert observed["full"].notices == []
    for name in ("float8", "float8 by rows"):
        has_float8 = card != "RTX 3090"
        assert (observed[name].last_step.float8_matmuls > 0) == has_float8
        assert ("--compile.enable" if has_float8 else "SM 8.9") in " ".join(observed[name].notices)
    # A matmul with scales by row may be a kernel of torch's own, and so none of cuBLAS's.
    float8, bf16 = (observed[name].last_step for name in ("a float8 base", "a bf16 base"))
    assert (float8.matmuls - float8.float8_matmuls < bf16.matmuls) == has_float8


def test_a_card_without_bf16_trains_on_the_references_and_says_so(packed):
    observed = run("T4", {"full": {}, "the main job": QLORA | OFFLOAD | packed | accumulating(3, 4), "fp32": FP32})
    assert "packed_attention" not in observed["the main job"].twins
    assert observed["full"].notices


def test_the_features_of_one_rank(packed, tmp_path):
    on_disk = OFFLOAD | {"offload.disk_path": str(tmp_path / "disk")}
    cases = {
        "no offload": VALIDATES_AND_SAVES,
        "offload": OFFLOAD | VALIDATES_AND_SAVES,
        "accumulated": OFFLOAD | accumulating(4, 4) | KEEP_ATTENTION,
        "one by one": OFFLOAD | accumulating(6, 4) | {"offload.max_micro_batches": 1},
        "weights stay": OFFLOAD | {"offload.weights": False, "offload.resident_layers": 1},
        "early update": EARLY | COMPACT | {"model.n_layers": 6},
        "state on the disk": on_disk,
        "base on the disk": on_disk | QLORA | {"offload.frozen": "disk"},
        "stock engine": STOCK | REFERENCE | packed,
        "tied, in tiles": TIED | TILES | OFFLOAD | {"offload.activations": True},
        "attention in tiles": HEAD_TILES | OFFLOAD | KEEP_ATTENTION | packed,
        "dropout": LORA | recompute("full") | {"lora.dropout": 0.1},
        "DPO": LORA | OFFLOAD | write_pairs(tmp_path / "pairs.jsonl", 64, 8) | {"training.seq_len": 192},
        "windows": {"model.name": "gemma3", "training.seq_len": 128} | packed,
        "fp32": FP32 | packed,
        "deterministic": packed | {"debug.deterministic": True},
    }
    observed = run("RTX 4090", cases)
    for name in ("offload", "accumulated", "weights stay", "base on the disk"):
        step = observed[name].last_step
        assert step.bytes_to_device > 10 * observed["no offload"].last_step.bytes_to_device, name
        assert (step.waits, step.pageable_copies) == (1, 1), f"{name}: the host waits only for the loss"


def test_inductor_compiles_the_blocks_around_the_twins_and_float8(packed):
    cases = {"QLoRA": QLORA | OFFLOAD | packed | recompute("full"), "float8": FLOAT8}
    observed = run("H100", {name: values | COMPILE for name, values in cases.items()})
    assert observed["float8"].last_step.float8_matmuls > 0 and observed["float8"].notices == []


def test_the_layouts_of_two_ranks(packed, tmp_path):
    cases = {
        "FSDP": VALIDATES_AND_SAVES | {"job.dump_folder": str(tmp_path / "FSDP")},
        "FSDP, the main job": QLORA | OFFLOAD | packed | accumulating(3, 4),
        "FSDP, stock": STOCK,
        "FSDP, float8": FLOAT8_GATHER | {"quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": True},
        "FSDP, float8, offload": FLOAT8_GATHER | OFFLOAD,
        "replicas": replicate(2) | EARLY,
        "TP": tensor(2) | {"model.vocab_size": 322},
        "TP, recomputed, offload": tensor(2) | recompute("full") | OFFLOAD | accumulating(2, 4) | packed,
        "TP, QLoRA": tensor(2) | QLORA | OFFLOAD | {"model.dim": 128, "model.ffn_dim": 256},
        "TP, a float8 base": tensor(2) | LORA | FLOAT8 | {"model.ffn_dim": 256},
        "CP": context(2) | VALIDATES_AND_SAVES | {"job.dump_folder": str(tmp_path / "CP"), "training.seq_len": 63},
        "CP, the main job": context(2) | QLORA | OFFLOAD | packed | accumulating(3, 4) | {"model.n_kv_heads": 1},
        "CP, in tiles": context(2) | HEAD_TILES | {"model.n_heads": 8, "model.n_kv_heads": 8},
        "CP, compiled": context(2) | COMPILE | packed,
        "1F1B": pipeline("1F1B") | VALIDATES_AND_SAVES | {"job.dump_folder": str(tmp_path / "1F1B")},
        "GPipe, offload": pipeline("GPipe") | OFFLOAD | QLORA,
        "interleaved": pipeline("Interleaved1F1B") | {"model.n_layers": 6},
    }
    assert all(each.last_step.collectives > 0 for each in run("RTX 4090", cases, ranks=2).values())


def test_an_odd_vocabulary_keeps_the_aligned_matmuls():
    odd = {"model.vocab_size": 323, "model.n_kv_heads": 4}
    cases = {
        "full": odd,
        "stock engine": odd | STOCK,
        "rows": odd | LORA | {"lora.trainable_token_indices": [321, 322]},
        "references": odd | REFERENCE,
    }
    unaligned = {name: each.last_step.unaligned_matmuls for name, each in run("RTX 4090", cases).items()}
    assert unaligned == {"full": 0, "stock engine": 0, "rows": 0, "references": 2 * 3}
    split = run("RTX 4090", {"FSDP": odd, "TP": odd | tensor(2) | {"model.vocab_size": 326, "model.dim": 128}}, ranks=2)
    assert [each.last_step.unaligned_matmuls for each in split.values()] == [0, 0]

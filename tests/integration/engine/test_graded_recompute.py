"""What each block keeps for backward, alone and where micro-batches go together."""

import pytest

from tests.support.counting import kernels_of_a_step
from tests.support.exhaustive import fewer_steps
from tests.support.settings import (
    COMPILE,
    KEEP_ATTENTION,
    TILES,
    accumulating,
    keep_layers,
    pipeline,
    recompute,
    tensor,
)
from tests.support.training import (
    FLOAT8,
    FP32,
    OFFLOAD,
    TRITON,
    assert_matches_in_fp32,
    reference,
    train,
    train_each,
)

TOGETHER = OFFLOAD | accumulating(3)
GRADED = KEEP_ATTENTION | keep_layers(1)


def work_of_each(runs):
    """Calls of attention's forward, matmuls, and the device's peak."""
    return [(attention_calls(names), names["mm"], counters.peak_bytes) for names, counters in kernels_of_a_step(*runs)]


def attention_calls(kernels):
    return sum(count for name, count in kernels.items() if "attention" in name and "backward" not in name)


@pytest.mark.parametrize("route", [TOGETHER, OFFLOAD | accumulating(3) | {"offload.max_micro_batches": 1}])
def test_the_mode_is_honoured_and_each_grade_computes_less(route):
    grades = [recompute("full"), KEEP_ATTENTION, keep_layers(1), recompute("2"), recompute("op"), {}]
    results = work_of_each(route | grade for grade in grades)
    attention, matmuls, _ = zip(*results, strict=True)
    assert attention == tuple(3 * calls for calls in (8, 4, 7, 6, 4, 4))
    full, with_attention, one_kept, two_kept, per_op, none = matmuls
    assert full == with_attention > per_op > none
    assert 4 * (full - one_kept) == 2 * (full - two_kept) == full - none


def test_what_is_kept_on_the_host_does_not_grow_the_device_peak_with_depth():
    values = TOGETHER | {"training.seq_len": 128}
    runs = [values | grade | {"model.n_layers": n} for grade in (KEEP_ATTENTION, recompute("op")) for n in (4, 12)]
    peaks = [work_of_each([run])[0][2] for run in runs]
    assert peaks[1] == pytest.approx(peaks[0], rel=0.01) and peaks[3] == pytest.approx(peaks[2], rel=0.01)


def test_a_mode_that_is_not_set_recomputes_in_full_and_says_so():
    values = TOGETHER | {"activation_checkpoint.mode": None, "training.steps": 1}
    unset, full = work_of_each([values, values | recompute("full")])
    assert unset[:2] == full[:2]
    (notice,) = train(values).notices
    assert 'activation_checkpoint.mode: works as "full", because it is not set' in notice


CASES = {
    "one rank": (
        1,
        [GRADED, OFFLOAD | GRADED, OFFLOAD | GRADED | TILES, OFFLOAD | GRADED | {"offload.activations": True}],
    ),
    "compiled": (1, [OFFLOAD | GRADED | COMPILE]),
    "FSDP 3": (3, [OFFLOAD | GRADED | {"training.local_batch_size": 2}]),
    "TP 2": (2, [OFFLOAD | GRADED | tensor(2)]),
    "PP 2": (2, [OFFLOAD | GRADED | pipeline("1F1B")]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_one_plain_process(name, accelerator):
    ranks, cases = CASES[name]
    runs = [FP32 | {"training.local_batch_size": 12} | values | fewer_steps(2) for values in cases]
    for values, outcome in zip(runs, train_each(runs, ranks, accelerator(ranks)), strict=True):
        assert_matches_in_fp32(outcome, reference(values))


def test_no_grade_changes_a_bit_with_dropout_packing_or_float8(accelerator, tmp_path):
    rows = (f'{{"prompt": "Say a. ", "completion": "{"a" * (number % 9 + 1)}"}}' for number in range(200))
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    packed = {"training.dataset": "sft", "training.dataset_path": str(tmp_path / "rows.jsonl"), "training.seq_len": 128}
    qlora = {"lora.enable": True, "lora.quantize_base": "nf4", "lora.dropout": 0.3}
    grades = [recompute("full"), GRADED, recompute("op")]
    for job in (packed | qlora, FLOAT8, packed | TRITON | {"lora.enable": True}):
        values = OFFLOAD | accumulating(2) | {"model.n_layers": 2, "training.steps": 2} | job
        full, *others = train_each([values | grade for grade in grades], 1, accelerator())
        assert all(other.losses == full.losses and other.norms == full.norms for other in others)

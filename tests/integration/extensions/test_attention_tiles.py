"""Attention on a few heads at a time, against attention whole."""

import pytest

from tests.support.adapters import LORA, QLORA, chats, plain_lora
from tests.support.exhaustive import fewer_steps, if_exhaustive
from tests.support.planning import machine, measured_device_peaks, workload
from tests.support.settings import COMPILE, HEAD_TILES, KEEP_ATTENTION, TILES, accumulating, recompute, tensor
from tests.support.training import (
    FLOAT8,
    FP32,
    OFFLOAD,
    REFERENCE,
    STOCK,
    assert_matches_in_fp32,
    reference,
    relative_error,
    tiny_config,
    train_each,
)
from torchtitan_ext.errors import UserError
from torchtitan_ext.planner.plan import make_plan

RUN = {"model.dim": 96, "model.n_heads": 6, "model.n_kv_heads": 3, "model.n_layers": 2}
RUN |= {"training.global_batch_size": 4, "training.local_batch_size": 2} | fewer_steps(2)


def test_it_matches_one_process(accelerator, tmp_path):
    ways = [
        {"training.tile_kv_heads": 2},  # the last tile is short
        {"model.name": "qwen2"} | STOCK | recompute("op"),  # biases
        {"model.name": "gemma3", "training.seq_len": 80} | OFFLOAD | KEEP_ATTENTION,  # windows, and norms on the heads
        {"model.name": "qwen3"} | OFFLOAD | TILES | chats(tmp_path),
        QLORA | OFFLOAD,
        *if_exhaustive(LORA | recompute("full"), REFERENCE | recompute("full"), {"training.tile_kv_heads": 5}),
    ]
    jobs = [RUN | FP32 | HEAD_TILES | way for way in ways]
    for values, outcome in zip(jobs, train_each(jobs, 1, accelerator()), strict=True):
        plain = plain_lora(values) if "lora.enable" in values else reference(values)
        assert_matches_in_fp32(outcome, plain, values.get("training.max_norm", 0.1))


def test_it_matches_under_tensor_parallel(accelerator):
    values = RUN | FP32 | HEAD_TILES | tensor(2) | OFFLOAD | {"model.name": "qwen3", "model.n_kv_heads": 6}
    assert_matches_in_fp32(train_each([values], 2, accelerator(2))[0], reference(values))


@pytest.mark.parametrize(
    "more", [LORA | {"lora.dropout": 0.3}, FLOAT8, FLOAT8 | LORA], ids=["dropout", "float8", "a float8 base"]
)
def test_it_matches_attention_whole_where_there_is_no_plain_oracle(more, accelerator):
    values = RUN | FP32 | more | {"training.steps": 1}
    tiled, whole = train_each([values | HEAD_TILES, values], 1, accelerator())
    assert relative_error(tiled.gradients, whole.gradients) < (1e-5 if "lora.dropout" in more else 3e-3)


def test_in_bf16_it_is_no_further_from_fp32_than_attention_whole(accelerator, tmp_path):
    values = RUN | OFFLOAD | KEEP_ATTENTION | chats(tmp_path) | {"model.name": "qwen3", "training.steps": 1}
    tiled, whole = train_each([values | HEAD_TILES, values], 1, accelerator())
    exact = reference(values).gradients
    assert relative_error(tiled.gradients, exact) <= 1.1 * relative_error(whole.gradients, exact)


def test_it_lowers_the_peak_as_planned(tracer):
    values = {"model.dim": 128, "model.n_heads": 16, "model.n_kv_heads": 8, "training.seq_len": 1024}
    values |= OFFLOAD | accumulating(1) | {"offload.activations": True, "training.tile_tokens": 128}
    (whole,), (tiled,) = (measured_device_peaks(values | more, 1, "sim") for more in ({}, HEAD_TILES))
    work = workload(values | HEAD_TILES)
    assert work.floor.device < make_plan(tracer, work, machine()).device.peak_bytes == pytest.approx(tiled, rel=0.02)
    assert tiled < 0.8 * whole


def test_compiling_is_refused():
    with pytest.raises(UserError, match=r"tile_kv_heads: does not work with torch\.compile"):
        tiny_config(HEAD_TILES | COMPILE)

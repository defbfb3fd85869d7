"""`offload_model` against the same loop on torch's AdamW."""

import ctypes
import gc

import pytest
import torch

from tests import simdevice
from tests.support.any_model import (
    MODELS,
    assert_trained_alike,
    offload,
    offloaded_outcome,
    plain_outcome,
    train_steps,
    transformers_model,
)
from tests.support.exhaustive import is_exhaustive
from tests.support.ranks import on_ranks
from tests.support.training import relative_error

BF16 = {"dtype": torch.bfloat16}


def _outcomes(runs):
    outcomes = [offloaded_outcome(kind, **options) for kind, options in runs]
    if getattr(torch.accelerator.current_accelerator(), "type", None) == "sim":
        assert simdevice.counters().races == []
    return outcomes


@pytest.fixture(scope="module")
def plain():
    return {kind: plain_outcome(kind, passes=4) for kind in MODELS}


@pytest.mark.quick
def test_on_the_cpu(plain):
    (outcomes,) = on_ranks(1, _outcomes, [(kind, {"passes": 4}) for kind in MODELS])
    for kind, ours in zip(MODELS, outcomes, strict=True):
        assert_trained_alike(ours, plain[kind], kind)


@pytest.mark.parametrize("ranks", [1, 2])
def test_on_an_accelerator_with_each_option(plain, accelerator, ranks, tmp_path):
    kinds = {1: ["gpt2", "olmo2", "t5", "recomputed"], 2: ["mixtral", "reentrant", "peft", "homemade"]}[ranks]
    kinds = MODELS if is_exhaustive() else kinds
    runs = [(kind, {}) for kind in kinds]
    settings = ({"resident_blocks": 2}, {"disk_path": tmp_path})
    runs += [(kind, more) for kind in ("gpt2", "homemade") if kind in kinds for more in settings]
    runs = [(kind, options | {"passes": 4 // ranks}) for kind, options in runs]
    for (kind, _), ours in zip(runs, on_ranks(ranks, _outcomes, runs, device=accelerator(ranks))[0], strict=True):
        assert_trained_alike(ours, plain[kind], kind)


@pytest.mark.parametrize("ranks", [1, 2])
def test_in_bf16_however_many_passes_add_up(ranks):
    runs = [(kind, passes) for kind in ("gpt_neox", "mixtral") for passes in (2, 8)] + [("olmo2", 4), ("gpt2", 48)]
    if not is_exhaustive():
        runs = {1: [("gpt_neox", 2), ("gpt2", 48)], 2: [("mixtral", 8), ("olmo2", 4)]}[ranks]
    outcomes = on_ranks(ranks, _outcomes, [(kind, BF16 | {"passes": passes // ranks}) for kind, passes in runs])[0]
    for (kind, passes), ours in zip(runs, outcomes, strict=True):
        plain = plain_outcome(kind, passes, torch.bfloat16)
        for name in ("gradients", "losses", "norms"):
            assert relative_error(getattr(ours, name), getattr(plain, name)) < 3e-3, (kind, passes, name)


def test_compact_state_stays_near_to_exact_state(accelerator):
    runs = [
        ("gpt_neox", BF16 | more) for more in ({}, {"state": "compact"}, {"state": "compact", "resident_blocks": 1})
    ]
    (exact, *others), start = on_ranks(1, _outcomes, runs, device=accelerator())[0], MODELS["gpt_neox"]().state_dict()
    for compact in others:
        moved = ({name: each.weights[name] - start[name] for name in start} for each in (compact, exact))
        assert 0 < relative_error(*moved) < 0.1  # Adam makes some percents of a step out of any rounding
        assert relative_error(compact.losses, exact.losses) < 1e-3


def _device_peak(layers, is_reentrant):
    model = transformers_model("gpt_neox", num_hidden_layers=layers, hidden_size=256, intermediate_size=1024)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    optimizer = offload(model, **BF16)
    train_steps(model, optimizer, range(2))
    return torch.accelerator.max_memory_allocated()


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_the_device_peak_grows_only_by_each_blocks_input(accelerator, is_reentrant):
    (few,), (many,) = (on_ranks(1, _device_peak, layers, is_reentrant, device=accelerator()) for layers in (3, 12))
    input_bytes, norm_bytes = 2 * 12 * 256 * 2, 8
    assert many - few <= 9 * (input_bytes + norm_bytes) < 0.02 * few


def _host_bytes(layers, options):
    """The parameters, and the resident memory: at its peak while offloading, in training, and with the model gone."""
    import psutil

    from torchtitan_ext.machine.host import peak_resident_bytes, return_freed_memory

    mmap_threshold = -3  # of `mallopt`. Above it a freed tensor leaves at once, and no thread's heap keeps it
    ctypes.CDLL(None).mallopt(mmap_threshold, 2**16)

    def resident_bytes():
        gc.collect()
        return_freed_memory()
        return psutil.Process().memory_info().rss

    model = transformers_model("gpt_neox", num_hidden_layers=layers, hidden_size=512, intermediate_size=2048)
    count, optimizer = sum(each.numel() for each in model.parameters()), offload(model, **BF16, **options)
    peak = peak_resident_bytes()
    train_steps(model, optimizer, range(1), passes=4)
    optimizer.wait()
    held = resident_bytes()
    del model, optimizer
    return count, peak, held, resident_bytes()


@pytest.mark.parametrize(("options", "size"), [({}, 14), ({"state": "compact"}, 8)])
def test_the_host_holds_the_model_once_and_lets_go_of_it(options, size):
    (few,), (many,) = (on_ranks(1, _host_bytes, layers, options, device="sim") for layers in (2, 14))
    count, *added_bytes = (more - less for less, more in zip(few, many, strict=True))
    # The original weights would add 4, and fp32 gradients 2.
    assert [each / count for each in added_bytes] == pytest.approx([size, size, 0], abs=1)

"""The host kernels and the state formats, against torch's optimizers."""

import math
import platform

import numba
import numpy as np
import pytest
import torch
from numba.core import event

from tests.support.optimizer import NUMEL, Stored, gradients, starting_weights
from tests.support.training import relative_error
from torchtitan_ext.config.sections.training import OptimizerOptions, ScheduleOptions
from torchtitan_ext.optim import kernels
from torchtitan_ext.optim.adam import AdamStep
from torchtitan_ext.optim.formats import Compact, Float32, Split
from torchtitan_ext.optim.norm import clip_scale, squared_norm
from torchtitan_ext.optim.schedule import lr_factor
from torchtitan_ext.optim.state import FIELDS


def run_torch(options, steps, dtype=torch.float32):
    weight = starting_weights().to(dtype)
    optimizer = getattr(torch.optim, options.name)(
        [weight], options.lr, (options.beta1, options.beta2), options.eps, options.weight_decay
    )
    for gradient in gradients(steps):
        weight.grad = gradient.to(dtype) * 0.5
        optimizer.step()
    return {"weight": weight, **optimizer.state[weight]}


def run_ours(format, options, steps, gradient_dtype=torch.bfloat16):
    stored = Stored(format, starting_weights())
    for number, gradient in enumerate(gradients(steps), 1):
        stored.update(gradient.to(gradient_dtype), AdamStep(options, number, options.lr, 0.5))
    return stored


@pytest.mark.parametrize("name", ["AdamW", "Adam"])
@pytest.mark.parametrize("lr", [pytest.param(1e-3, marks=pytest.mark.exhaustive), 1e-5])
@pytest.mark.parametrize(
    "format, gradient_dtype", [(Split(), torch.bfloat16), (Split(), torch.float32), (Float32(), torch.float32)]
)
def test_the_host_update_follows_torch_to_rounding_over_1000_steps(format, gradient_dtype, lr, name):
    options = OptimizerOptions(name=name, lr=lr)
    ours, theirs = run_ours(format, options, 1000, gradient_dtype), run_torch(options, 1000)
    exact = run_torch(options, 1000, torch.float64)
    for field in FIELDS:
        # Adam's decay makes weights circle zero, which magnifies rounding. So torch's own rounding is the yardstick.
        rounding = relative_error(theirs[field], exact[field])
        assert relative_error(ours[field], theirs[field]) < (1e-6 if name == "AdamW" else 3 * rounding)
    assert relative_error(theirs["weight"], starting_weights()) > 0.05, "the weights must have moved"


def test_bf16_plus_remainder_is_the_fp32_weight_exactly():
    bits = torch.randint(-(2**31), 2**31, (1 << 18,), generator=torch.Generator().manual_seed(0)).int()
    ties = bits & ~0xFFFF | 0x8000
    values = torch.cat([bits, ties]).view(torch.float32)
    values = values[values.abs() < 1e38]
    stored = Stored(Split(), values)
    assert torch.equal(stored["weight"].view(torch.int32), values.view(torch.int32))
    is_tie = values.view(torch.int32) & 0xFFFF == 0x8000
    assert torch.equal(stored.weight[~is_tie], values.bfloat16()[~is_tie])


@pytest.mark.parametrize("format", [Float32(), Split(), Compact(OptimizerOptions())], ids=lambda f: type(f).__name__)
def test_state_survives_being_read_and_written_bit_for_bit(format):
    dtype = torch.float32 if type(format) is Float32 else torch.bfloat16
    trained = run_ours(format, OptimizerOptions(), 30, dtype)
    gradient = gradients(1)[0].to(dtype) * (torch.arange(NUMEL) % 2)
    for number in range(31, 2000):  # half of the moments decay to nothing
        trained.update(gradient, AdamStep(OptimizerOptions(), number, 1e-3))
    copy = Stored(format, torch.zeros(NUMEL))
    for field in FIELDS:
        copy[field] = trained[field]
    assert all(map(torch.equal, [copy.weight, *copy.state], [trained.weight, *trained.state]))


@pytest.mark.parametrize("beta2", [0.95, 0.999])
@pytest.mark.parametrize("lr", [1e-3, 1e-5, 1e-6])
def test_compact_state_keeps_small_updates(lr, beta2):
    options = OptimizerOptions(lr=lr, beta2=beta2, weight_decay=0)
    moved = run_torch(options, 300)["weight"] - starting_weights()
    ours = run_ours(Compact(options), options, 300)["weight"] - starting_weights()
    assert relative_error(ours, moved) < 0.05
    assert (ours @ moved / (moved @ moved)).item() == pytest.approx(1, abs=0.005), "the rounding must have no bias"
    if lr <= 1e-5:
        plain_bf16 = run_torch(options, 300, torch.bfloat16)["weight"] - starting_weights().bfloat16()
        assert relative_error(plain_bf16, moved) > 0.5, "this rate must be too small for bf16"


def test_compact_state_is_updated_alike_by_the_host_kernel_and_by_torch():
    options = OptimizerOptions()
    format = Compact(options)
    by_kernel, by_torch = (run_ours(format, options, 20) for _ in range(2))
    step, gradient = AdamStep(options, 21, 1e-3, 0.7), gradients(21)[-1]
    by_kernel.update(gradient, step)
    format.update_with_torch(by_torch.weight, gradient, by_torch.state, step, 0)
    # They draw the same noise, so only a last-bit difference that falls on a rounding boundary can show.
    assert (by_kernel.state[0] != by_torch.state[0]).float().mean() < 0.01
    assert relative_error(by_torch["weight"], by_kernel["weight"]) < 2e-6


def test_the_norm_is_accurate_where_one_fp32_sum_is_not():
    values = torch.full(((1 << 26) + 5,), 0.1)
    assert squared_norm(values).item() == pytest.approx(len(values) * values[0].item() ** 2, rel=1e-5)
    assert squared_norm(values[:0]) == 0


def test_clipping_scales_as_torch_does():
    weight = torch.zeros(2)
    weight.grad = torch.tensor([3.0, 4.0])
    torch.nn.utils.clip_grad_norm_([weight], 2.0)
    assert weight.grad[0].item() == pytest.approx(3 * clip_scale(5.0, 2.0))
    assert clip_scale(1.0, 2.0) == clip_scale(5.0, 0) == 1


@pytest.mark.parametrize(
    "options, factors",
    [
        ({"warmup_steps": 2}, [1 / 2, 1, 1, 3 / 4, 2 / 4, 1 / 4]),
        ({"warmup_steps": 0, "decay_ratio": 0.5}, [1, 1, 1, 1, 2 / 3, 1 / 3]),
        ({"warmup_steps": 2, "decay_ratio": 0}, [1 / 2, 1, 1, 1, 1, 1]),
        ({"warmup_steps": 200}, [1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6, 1]),
        ({"warmup_ratio": 0.3, "min_lr_factor": 0.2}, [1 / 2, 1, 1, 0.8, 0.6, 0.4]),
        ({"warmup_steps": 2, "decay_type": "sqrt"}, [1 / 2, 1, 1, 1 / 2, 1 - math.sqrt(1 / 2), 1 - math.sqrt(3 / 4)]),
        ({"warmup_steps": 3, "decay_type": "cosine"}, [1 / 3, 2 / 3, 1, 1, 3 / 4, 1 / 4]),
        ({"warmup_steps": 1, "total_steps": 3}, [1, 1, 1 / 2, 0, 0, 0]),
    ],
)
def test_schedules(options, factors):
    assert [lr_factor(ScheduleOptions(**options), step, 6) for step in range(1, 7)] == pytest.approx(factors)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the width is forced only on x86-64")
def test_the_kernels_vector_width_does_not_reach_other_numba_code():
    def total(values):
        result = np.float32(0)
        for i in range(values.size):
            result += values[i]
        return result

    values = np.array([1e8] + [1] * 1023, np.float32)  # in order, each 1 is lost; a forced width reorders the sum
    with event.trigger_event("numba:compile", {"dispatcher": kernels.update_split}):
        assert numba.njit(total)(values) > 1e8
    assert numba.njit(total)(values) == 1e8

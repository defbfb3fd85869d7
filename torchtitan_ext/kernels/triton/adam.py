"""The host's kernels of `optim/kernels.py`, for a device. Compact state draws the same noise on both."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchtitan_ext.kernels import adam
from torchtitan_ext.kernels.triton.tiles import load, tile_for

_NEGLIGIBLE_MOMENT, _SMALLEST_ROOT = tl.constexpr(adam.NEGLIGIBLE_MOMENT), tl.constexpr(adam.SMALLEST_ROOT)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, adam.HASH_MULTIPLIERS)


@triton.jit
def _own_run(numel: tl.tensor, NUMEL: tl.constexpr) -> tuple:
    at = tl.program_id(0).to(tl.int64) * NUMEL + tl.arange(0, NUMEL)
    return at, at < numel


@triton.jit
def _master(weights: tl.tensor, remainder: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return ((tl.load(weights, inside).to(tl.int32) << 16) + remainder.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _store_high_half(weights: tl.tensor, bits: tl.tensor, inside: tl.tensor) -> None:
    tl.store(weights, ((bits + 0x8000) >> 16).to(tl.int16), inside)


@triton.jit
def _flushed(moment: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(moment) < _NEGLIGIBLE_MOMENT, 0.0, moment)


@triton.jit
def _exact(
    weights: tl.tensor, gradients: tl.tensor, remainders: tl.tensor, ms: tl.tensor, vs: tl.tensor,
    gradient_scale: tl.tensor, l2: tl.tensor, shrink: tl.tensor, new_in_m: tl.tensor,
    beta2: tl.tensor, new_in_v: tl.tensor, rate: tl.tensor, eps: tl.tensor,
    numel: tl.tensor, NUMEL: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _own_run(numel, NUMEL)
    if remainders is None:
        weight = load(weights + at, inside)
    else:
        weight = _master(weights + at, tl.load(remainders + at, inside), inside)
    g = load(gradients + at, inside) * gradient_scale + l2 * weight
    m = load(ms + at, inside)
    m, v = m + new_in_m * (g - m), beta2 * load(vs + at, inside) + new_in_v * g * g
    weight = shrink * weight - rate * m / (tl.sqrt_rn(v) + eps)

    if remainders is None:
        tl.store(weights + at, weight, inside)
    else:
        bits = weight.to(tl.int32, bitcast=True)
        _store_high_half(weights + at, bits, inside)
        tl.store(remainders + at, bits.to(tl.int16), inside)
    tl.store(ms + at, _flushed(m), inside)
    tl.store(vs + at, _flushed(v), inside)


@triton.jit(do_not_specialize=["seed"])
def _compact(
    weights: tl.tensor, gradients: tl.tensor, words: tl.tensor,
    gradient_scale: tl.tensor, l2: tl.tensor, shrink: tl.tensor, new_in_m: tl.tensor,
    beta2: tl.tensor, new_in_v: tl.tensor, rate: tl.tensor, eps: tl.tensor,
    ratio_unit: tl.tensor, seed: tl.tensor, numel: tl.tensor, NUMEL: tl.constexpr,
) -> None:  # fmt: skip
    at, inside = _own_run(numel, NUMEL)
    word = tl.load(words + at, inside, other=0)
    weight = _master(weights + at, (word << 8).to(tl.int16), inside)
    root = (word >> 1 & 0x7FFF8000).to(tl.float32, bitcast=True)
    m = (word >> 8).to(tl.int8).to(tl.float32) * ratio_unit * root
    g = load(gradients + at, inside) * gradient_scale + l2 * weight
    m, v = m + new_in_m * (g - m), beta2 * root * root + new_in_v * g * g
    root = tl.maximum(tl.sqrt_rn(v), _SMALLEST_ROOT)
    weight = shrink * weight - rate * m / (root + eps)
    fine_ratio = tl.minimum(tl.maximum(m * (256 / ratio_unit) / root, -127.0 * 256), 127.0 * 256)

    noise = (at.to(tl.int32) + seed) * _FIRST_MULTIPLIER
    noise = (noise ^ (noise >> 15 & 0x1FFFF)) * _SECOND_MULTIPLIER
    bits = weight.to(tl.int32, bitcast=True) + (noise >> 24 & 0xFF)
    ratio = fine_ratio.to(tl.int32) + (noise >> 16 & 0xFF)
    root_bits = root.to(tl.int32, bitcast=True) + (noise >> 1 & 0x7FFF)

    _store_high_half(weights + at, bits, inside)
    tl.store(words + at, (root_bits >> 15 << 16) | (ratio & 0xFF00) | (bits >> 8 & 0xFF), inside)


def _launch(kernel: triton.JITFunction, weights: Tensor, *arguments: object) -> None:
    bits = weights.view(torch.int16) if weights.dtype == torch.bfloat16 else weights
    tile = tile_for(1)  # a flat array is one column
    kernel[tile.grid(len(weights), 1)](bits, *arguments, len(weights), tile.rows, **tile.options(values_per_thread=8))


def adam_exact(
    weights: Tensor, gradients: Tensor, remainders: Tensor | None, ms: Tensor, vs: Tensor, coefficients: list[float]
) -> None:
    _launch(_exact, weights, gradients, remainders, ms, vs, *coefficients)


def adam_compact(
    weights: Tensor, gradients: Tensor, words: Tensor, coefficients: list[float], ratio_unit: float, seed: int
) -> None:
    signed_seed = (seed + 2**31) % 2**32 - 2**31  # Triton takes a number's type from its size
    _launch(_compact, weights, gradients, words, *coefficients, ratio_unit, signed_seed)

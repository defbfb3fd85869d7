"""Adam on the host, in one pass over memory. `formats.py` describes the layouts."""

import platform
from functools import partial
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from numba import float32, int8, int16, int32, uint32
from numba.core import event

from torchtitan_ext.kernels import adam
from torchtitan_ext.kernels.adam import HASH_MULTIPLIERS
from torchtitan_ext.kernels.host import from_bits, host_kernel, to_bits, widen
from torchtitan_ext.optim.adam import Coefficients

Array = np.ndarray

_NEGLIGIBLE, SMALLEST_ROOT = np.float32(adam.NEGLIGIBLE_MOMENT), np.float32(adam.SMALLEST_ROOT)
_SQUARE_OVERFLOWS = 0x5F80  # 2^64, in bf16


class _WideVectors(event.Listener):
    """32 values to a turn of these loops. With LLVM's choice of 8, an AVX2 core mostly waits for its own results."""

    def on_start(self, compilation: Any) -> None:
        self._force_width(compilation, 32)

    def on_end(self, compilation: Any) -> None:
        self._force_width(compilation, 0)  # the option is the process's, and must not reach anyone else's code

    def _force_width(self, compilation: Any, width: int) -> None:
        if compilation.data["dispatcher"] in _KERNELS:
            llvmlite.binding.set_option("", f"-force-vector-width={width}")


@numba.njit(inline="always")
def _moments(weight: Any, gradient: Any, m: Any, v: Any, c: Coefficients) -> tuple[Any, Any]:
    g = widen(gradient) * c.gradient_scale + c.l2 * weight
    return m + c.new_in_m * (g - m), c.beta2 * v + c.new_in_v * g * g


@numba.njit(inline="always")
def _flushed(moment: Any) -> Any:
    return float32(0) if abs(moment) < _NEGLIGIBLE else moment


@host_kernel
def update_float32(weights: Array, gradients: Array, ms: Array, vs: Array, c: Coefficients) -> None:
    for i in range(weights.size):
        m, v = _moments(weights[i], gradients[i], ms[i], vs[i], c)
        weights[i] = c.shrink * weights[i] - c.rate * m / (np.sqrt(v) + c.eps)
        ms[i], vs[i] = _flushed(m), _flushed(v)


@host_kernel
def update_split(weights: Array, gradients: Array, remainders: Array, ms: Array, vs: Array, c: Coefficients) -> None:
    for i in range(weights.size):
        weight = from_bits(int32((weights[i] << 16) + remainders[i]))
        m, v = _moments(weight, gradients[i], ms[i], vs[i], c)
        bits = to_bits(c.shrink * weight - c.rate * m / (np.sqrt(v) + c.eps))
        weights[i], remainders[i] = int16(int32(bits + 0x8000) >> 16), int16(bits)
        ms[i], vs[i] = _flushed(m), _flushed(v)


@partial(host_kernel, fastmath={"contract", "nnan", "nsz"})  # this one is bound by arithmetic, not by memory
def update_compact(weights: Array, gradients: Array, words: Array, c: Coefficients, ratio_unit: Any, seed: Any) -> None:
    per_unit = float32(256) / ratio_unit
    for i in range(weights.size):
        weight, m, v = _unpack(weights[i], words[i], ratio_unit)
        m, v = _moments(weight, gradients[i], m, v, c)
        root, noise = max(np.sqrt(v), SMALLEST_ROOT), _noise(i, seed)
        weight = c.shrink * weight - c.rate * m / (root + c.eps)
        weights[i], words[i] = _with_weight(_pack_moments(m, root, per_unit, noise), weight, noise)


@numba.njit(inline="always")
def _unpack(high_half: Any, word: Any, ratio_unit: Any) -> tuple[Any, Any, Any]:
    root = from_bits(int32(uint32(word & 0xFFFF0000) >> 1))
    weight = from_bits(int32((high_half << 16) + int16(word << 8)))
    return weight, float32(int8(word >> 8)) * ratio_unit * root, root * root


@numba.njit(inline="always")
def _noise(index: Any, seed: Any) -> Any:
    noise = uint32(uint32(uint32(index) + seed) * uint32(HASH_MULTIPLIERS[0]))
    return uint32(uint32(noise ^ (noise >> 15)) * uint32(HASH_MULTIPLIERS[1]))


@numba.njit(inline="always")
def _pack_moments(m: Any, root: Any, per_unit: Any, noise: Any) -> Any:
    fine_ratio = min(max(m * per_unit / root, float32(-127 * 256)), float32(127 * 256))
    ratio = int32(int32(fine_ratio) + int32((noise >> 16) & 0xFF))
    root_bits = int32(to_bits(root) + int32((noise >> 1) & 0x7FFF))
    return int32(((root_bits << 1) & 0xFFFF0000) | (ratio & 0xFF00))


@numba.njit(inline="always")
def _with_weight(moments: Any, weight: Any, noise: Any) -> tuple[Any, Any]:
    bits = int32(to_bits(weight) + int32(noise >> 24))
    return int16(int32(bits + 0x8000) >> 16), int32(moments | ((bits >> 8) & 0xFF))


# The update during backward; see `EarlyPass`. The stored moments are those from before the guessed step.


@numba.njit(inline="always")
def _tame(gradient: Any) -> Any:
    """Zero if it is not finite or its square is not. The norm is then not finite either, so the step is taken back."""
    return from_bits(int32(gradient << 16) if int16(gradient & 0x7FFF) < _SQUARE_OVERFLOWS else int32(0))


@numba.njit(inline="always")
def _advanced(gradient: Any, m: Any, v: Any, c: Coefficients) -> tuple[Any, Any]:
    g = gradient * c.gradient_scale
    return m + c.new_in_m * (g - m), c.beta2 * v + c.new_in_v * g * g


@numba.njit(inline="always")
def _correction(gradient: Any, m: Any, v: Any, guessed: Coefficients, true: Coefficients) -> tuple[Any, ...]:
    """What to add to the weight, the true moments, and the second one's root. Roots and divisions set the pace."""
    guessed_m, guessed_v = _advanced(gradient, m, v, guessed)
    m, v = _advanced(gradient, m, v, true)
    root = np.sqrt(v)
    a, b = np.sqrt(guessed_v) + guessed.eps, root + true.eps
    return (guessed.rate * guessed_m * b - true.rate * m * a) / (a * b), m, v, root


@host_kernel
def update_split_early(
    weights: Array,
    last_gradients: Array,
    gradients: Array,
    remainders: Array,
    ms: Array,
    vs: Array,
    guessed: Coefficients,
    true: Coefficients,
    c: Coefficients,
) -> None:
    for i in range(weights.size):
        change, m, v, _ = _correction(_tame(last_gradients[i]), ms[i], vs[i], guessed, true)
        weight, m, v = from_bits(int32((weights[i] << 16) + remainders[i])) + change, _flushed(m), _flushed(v)
        ms[i], vs[i] = m, v
        m, v = _advanced(_tame(gradients[i]), m, v, c)
        bits = to_bits(c.shrink * weight - c.rate * m / (np.sqrt(v) + c.eps))
        weights[i], remainders[i] = int16(int32(bits + 0x8000) >> 16), int16(bits)


@partial(host_kernel, fastmath={"contract", "nnan", "nsz"})
def update_compact_early(
    weights: Array,
    last_gradients: Array,
    gradients: Array,
    words: Array,
    guessed: Coefficients,
    true: Coefficients,
    c: Coefficients,
    ratio_unit: Any,
    seed: Any,
) -> None:
    per_unit, moves_moments = float32(256) / ratio_unit, true.new_in_m > 0
    for i in range(weights.size):
        weight, m, v = _unpack(weights[i], words[i], ratio_unit)
        change, m, _, root = _correction(_tame(last_gradients[i]), m, v, guessed, true)
        noise = _noise(i, seed)
        moments = _pack_moments(m, max(root, SMALLEST_ROOT), per_unit, noise)
        moments = moments if moves_moments else int32(words[i] & ~0xFF)
        _, m, v = _unpack(weights[i], moments, ratio_unit)  # as they are stored, which is what the next pass will have
        m, v = _advanced(_tame(gradients[i]), m, v, c)
        weight = c.shrink * (weight + change) - c.rate * m / (np.sqrt(v) + c.eps)
        weights[i], words[i] = _with_weight(moments, weight, noise)


_KERNELS = (update_float32, update_split, update_compact, update_split_early, update_compact_early)

if platform.machine() == "x86_64":
    event.register("numba:compile", _WideVectors())

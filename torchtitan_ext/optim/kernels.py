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


class _WideVectors(event.Listener):
    """32 values to a turn of these loops. With LLVM's choice of 8, an AVX2 core mostly waits for its own results."""

    def on_start(self, compilation: Any) -> None:
        self._force_width(compilation, 32)

    def on_end(self, compilation: Any) -> None:
        self._force_width(compilation, 0)  # the option is the process's, and must not reach anyone else's code

    def _force_width(self, compilation: Any, width: int) -> None:
        if compilation.data["dispatcher"] in (update_float32, update_split, update_compact):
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
        word = words[i]
        weight = from_bits(int32((weights[i] << 16) + int16(word << 8)))
        root = from_bits(int32(uint32(word & 0xFFFF0000) >> 1))
        m = float32(int8(word >> 8)) * ratio_unit * root
        m, v = _moments(weight, gradients[i], m, root * root, c)
        root = max(np.sqrt(v), SMALLEST_ROOT)
        bits = to_bits(c.shrink * weight - c.rate * m / (root + c.eps))
        fine_ratio = min(max(m * per_unit / root, float32(-127 * 256)), float32(127 * 256))

        noise = uint32(uint32(uint32(i) + seed) * uint32(HASH_MULTIPLIERS[0]))
        noise = uint32(uint32(noise ^ (noise >> 15)) * uint32(HASH_MULTIPLIERS[1]))
        bits = int32(bits + int32(noise >> 24))
        ratio = int32(int32(fine_ratio) + int32((noise >> 16) & 0xFF))
        root_bits = int32(to_bits(root) + int32((noise >> 1) & 0x7FFF))

        weights[i] = int16(int32(bits + 0x8000) >> 16)
        words[i] = int32(((root_bits << 1) & 0xFFFF0000) | (ratio & 0xFF00) | ((bits >> 8) & 0xFF))


if platform.machine() == "x86_64":
    event.register("numba:compile", _WideVectors())

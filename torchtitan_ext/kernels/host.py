"""What the host's kernels share. Numba compiles them for the CPU that it finds.

bf16 values arrive as their int16 bits. Numba widens integer arithmetic to 64 bits, so each result is narrowed
again, which lets LLVM keep 32-bit lanes.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import float32, int32, types
from numba.extending import intrinsic, overload
from torch import Tensor


def host_kernel(function: Callable[..., Any], fastmath: set[str] | bool = False) -> Callable[..., Any]:
    """Without `fastmath` the results round as torch's do, and are the same on every CPU."""
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": fastmath}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # no folder can be written, so compile in each run
        return numba.njit(**options)(function)


def as_arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [(tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy() for tensor in tensors]


@intrinsic
def from_bits(context: Any, bits: Any) -> Any:
    return float32(int32), lambda ctx, builder, _, args: builder.bitcast(args[0], ctx.get_value_type(float32))


@intrinsic
def to_bits(context: Any, value: Any) -> Any:
    return int32(float32), lambda ctx, builder, _, args: builder.bitcast(args[0], ctx.get_value_type(int32))


def widen(value: Any) -> Any:
    """An fp32 or bf16 value as fp32."""
    raise NotImplementedError("only for use in a kernel")


@overload(widen)
def _widen_by_type(value):  # type: ignore[no-untyped-def]  # numba requires the signatures to be identical
    if isinstance(value, types.Float):
        return lambda value: value
    return lambda value: from_bits(int32(value << 16))

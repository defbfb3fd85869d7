"""Launches a kernel without Triton's binding of its arguments, which takes the host longer than the launch itself."""

from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor

from torchtitan_ext.kernels.triton.matmul_tiles import MatmulTile
from torchtitan_ext.kernels.triton.tiles import Tile

_MAX_REMEMBERED = 4096  # each count of tokens is another call, though not another compilation

# By all that Triton could specialise on: each tensor's dtype and alignment, and every other argument's value.
_launchers: dict[tuple[Any, ...], Callable[..., None]] = {}


def launch(
    kernel: triton.JITFunction,
    grid: tuple[int, int],
    tile: Tile | MatmulTile,
    *arguments: Any,
    values_per_thread: int = 16,
) -> None:
    """The kernel takes `arguments`, of which the first is a tensor, and then the tile's sizes."""
    device_index = arguments[0].get_device()
    call, values = [id(kernel), grid, tile, device_index], []
    for argument in arguments:
        if isinstance(argument, Tensor):
            values.append(address := argument.data_ptr())
            call += argument.dtype, address % 16
        else:
            values.append(argument)
            call.append(argument)
    if (launcher := _launchers.get(key := tuple(call))) is not None:
        launcher(*values, *tile, stream=triton.runtime.driver.active.get_current_stream(device_index))
        return
    compiled = kernel[grid](*arguments, *tile, **tile.options(values_per_thread))
    if isinstance(compiled, triton.compiler.CompiledKernel):  # the interpreter has none
        if len(_launchers) >= _MAX_REMEMBERED:
            _launchers.clear()
        _launchers[key] = compiled[(*grid, 1)]

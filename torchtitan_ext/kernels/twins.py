"""Which twins there are, and which of them this process uses. Imports no torch."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, get_args

if TYPE_CHECKING:
    import torch

Twin = Literal["swiglu", "rope", "norm", "loss", "nf4", "adam", "projection", "gradient_sum", "packed_attention"]
TWINS: tuple[Twin, ...] = get_args(Twin)

# These are calls of torch that have no kernel for the CPU.
_NOT_ON_THE_CPU: tuple[Twin, ...] = ("gradient_sum", "packed_attention")

# For the whole process and not one thread, because autograd runs backward on threads of its own.
_in_use: frozenset[Twin] = frozenset()
_device_type = ""


def wanted_twins(backend: str, device_type: str) -> list[Twin]:
    """Those that `kernels.backend` asks for on such a device."""
    if backend == "reference" or (backend == "auto" and device_type == "cpu"):
        return []
    return [twin for twin in TWINS if device_type != "cpu" or twin not in _NOT_ON_THE_CPU]


@contextmanager
def using_twins(twins: Collection[Twin], device: "torch.device") -> Iterator[None]:
    """Inside, these take the place of their references for tensors on that kind of device."""
    global _in_use, _device_type
    before = _in_use, _device_type
    _in_use, _device_type = frozenset(twins), device.type
    try:
        yield
    finally:
        _in_use, _device_type = before


def uses_twin(twin: Twin, device: "torch.device") -> bool:
    return twin in _in_use and device.type == _device_type

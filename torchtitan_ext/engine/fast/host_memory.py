"""Host buffers that cross the bus: pinned once, and kept for the run."""

import logging
from collections.abc import Callable

import torch
from torch import Tensor

from torchtitan_ext.machine.device import PINNING_ADVICE, host_zeros, pinned_zeros, synchronize
from torchtitan_ext.machine.sizes import format_size

logger = logging.getLogger(__name__)


class HostMemory:
    def __init__(self, device: torch.device, pin: bool) -> None:
        self._device = device
        self._pin = pin and device.type != "cpu"
        self._pinned_bytes = 0
        self._unlocks: list[Callable[[], object]] = []

    def zeros(self, numel: int, dtype: torch.dtype) -> Tensor:
        if self._pin and numel:
            try:
                pages, unlock = pinned_zeros(self._device, numel * dtype.itemsize)
            except RuntimeError:
                self._pin = False
                logger.warning(
                    "The system would pin no more than %s of host memory. The rest is pageable, so its copies will "
                    "not overlap with compute. %s",
                    format_size(self._pinned_bytes),
                    PINNING_ADVICE,
                )
            else:
                self._pinned_bytes += len(pages)
                self._unlocks.append(unlock)
                return pages.view(dtype)
        return host_zeros(numel, dtype)

    def close(self) -> None:
        if self._unlocks:
            synchronize(self._device)
        while self._unlocks:
            self._unlocks.pop()()

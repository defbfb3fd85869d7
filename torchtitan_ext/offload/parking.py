"""Activations that wait in host memory. The host never waits for one: events order all of the copies."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchtitan_ext.offload.host_memory import HostMemory
from torchtitan_ext.offload.side_stream import SideStream


@dataclass
class Parked:
    on_device: Tensor | None = None
    on_host: Tensor | None = None
    last_copy: torch.Event | None = None  # the latest copy into or out of `on_host`
    is_arriving: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return next(tensor for tensor in (self.on_device, self.on_host) if tensor is not None).dtype


class Parking:
    """Its buffers are reused, so all activations must have one shape and dtype, as those between blocks do."""

    def __init__(self, device: torch.device, host_memory: HostMemory) -> None:
        self._host_memory = host_memory
        self._downloads, self._uploads = SideStream(device), SideStream(device)
        self._vacant: list[tuple[Tensor, torch.Event | None]] = []

    def park(self, tensor: Tensor, stays_on_device: bool = False) -> Parked:
        """Copy `tensor` to the host. With `stays_on_device`, its next use needs no copy back."""
        if not self._vacant:
            self._vacant.append((self._host_memory.zeros(tensor.numel(), tensor.dtype).view(tensor.shape), None))
        buffer, last_read = self._vacant.pop(0)
        tensor = tensor.contiguous()
        self._downloads.drain()
        with self._downloads.running(last_read) as landed:
            buffer.copy_(tensor, non_blocking=True)
        self._downloads.keep_until(landed, tensor)
        return Parked(tensor if stays_on_device else None, buffer, landed)

    def prefetch(self, parked: Parked) -> None:
        if parked.on_device is None:
            assert parked.on_host is not None
            (parked.on_device,), parked.last_copy = self._uploads.upload([parked.on_host], parked.last_copy)
            parked.is_arriving = True

    def take(self, parked: Parked, for_good: bool) -> Tensor:
        """The tensor on the device. Unless it is taken `for_good`, it can be taken again."""
        self.prefetch(parked)
        if parked.is_arriving and parked.last_copy is not None:
            self._uploads.await_event(parked.last_copy)
        tensor, parked.on_device, parked.is_arriving = parked.on_device, None, False
        if for_good and parked.on_host is not None:
            self._vacant.append((parked.on_host, parked.last_copy))
            parked.on_host = None
        assert tensor is not None
        return tensor

    def drain(self) -> None:
        self._downloads.drain()

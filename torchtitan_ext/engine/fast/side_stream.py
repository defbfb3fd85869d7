"""Work that runs beside the compute stream."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from torchtitan_ext.machine.bus import copy_in_slices


class SideStream:
    """A stream whose tensors belong to the compute stream, which gets them back only after waiting for the work.

    `record_stream` would be safe too, but frees at a moment that depends on timing. This way, the device's peak is
    the same in every run, and can be predicted.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = torch.get_device_module(device)
        self._stream = self._module.Stream()
        self._in_use: tuple[Tensor, ...] = ()
        self._released: torch.Event | None = None

    @contextlib.contextmanager
    def running(self, *after: torch.Event | None) -> Iterator[torch.Event]:
        """Run the body here, after all compute that was issued so far. The event that it yields marks its end."""
        self._stream.wait_stream(self._module.current_stream(self._device.index))
        for event in after:
            if event is not None:
                self._stream.wait_event(event)
        done = self._module.Event()
        with self._module.stream(self._stream):
            yield done
            done.record()

    def upload(self, on_host: list[Tensor], *after: torch.Event | None) -> tuple[list[Tensor], torch.Event]:
        """Start copies to the device. The caller holds them until it has called `await_event`."""
        on_device = [torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device) for tensor in on_host]
        with self.running(*after) as arrived:
            for destination, source in zip(on_device, on_host, strict=True):
                copy_in_slices(destination.view(-1), source.view(-1))
        return on_device, arrived

    def await_event(self, event: torch.Event) -> None:
        """Make the compute stream wait. The host does not."""
        self._module.current_stream(self._device.index).wait_event(event)

    def keep_until(self, event: torch.Event, *tensors: Tensor) -> None:
        """Keep these alive while this stream reads them, in place of those that were kept before."""
        self.drain()
        self._in_use, self._released = tensors, event

    def drain(self) -> None:
        if self._released is not None:
            self.await_event(self._released)
        self._in_use, self._released = (), None

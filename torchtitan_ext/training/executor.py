"""Running one step's sequences through the model."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from torchtitan_ext.data.batch import Batch
from torchtitan_ext.engine.units import Direct, MicroBatch, Route, Stage
from torchtitan_ext.machine.device import upload


class Executor:
    """For a rank that has the whole model. Nothing is read back from the device."""

    def __init__(
        self,
        stages: Sequence[Stage],
        rope: Tensor,
        micro_batch_size: int,
        micro_batches_together: int = 1,
        route: Callable[[Sequence[MicroBatch]], Route] = Direct,
    ) -> None:
        self.stages = stages
        self.rope = rope
        self._device = rope.device
        self._micro_batch_size = micro_batch_size
        self._together = micro_batches_together
        self._route = route

    def forward_backward(self, batch: Batch) -> Tensor:
        """This rank's share of the step's mean loss. The gradients are left with the engine."""
        loss = torch.zeros((), device=self._device)
        for group in self._split(batch, self._together, loss_scale=1 / max(1, batch.trained_tokens)):
            loss += self._train(group)
        return loss

    @torch.no_grad()
    def summed_loss(self, batch: Batch) -> Tensor:
        """This rank's share of the loss summed over the trained tokens, without dropout."""
        loss = torch.zeros((), device=self._device)
        for stage in self.stages:
            stage.eval()
        for group in self._split(batch, 1, loss_scale=1.0):
            loss += self._evaluate(*group)
        for stage in self.stages:
            stage.train()
            for module in stage.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()  # what waits gathered for a backward would be stale after the next update
        return loss

    def _train(self, group: Sequence[MicroBatch]) -> Tensor:
        loss = self.stages[0](None, self._route(group))
        loss.backward()
        return loss.detach()

    def _evaluate(self, batch: MicroBatch) -> Tensor:
        return self.stages[0](None, Direct([batch]))

    def _split(self, batch: Batch, together: int, loss_scale: float) -> Iterator[list[MicroBatch]]:
        sequences, tokens = batch.inputs.shape
        scale, rope = torch.full((), loss_scale, device=self._device), self.rope[:tokens]

        def micro_batch(start: int) -> MicroBatch:
            rows = slice(start, start + self._micro_batch_size)
            inputs, labels = upload(batch.inputs[rows], self._device), upload(batch.labels[rows], self._device)
            if batch.positions is None:
                return MicroBatch(inputs, labels, None, None, rope, scale)
            positions = batch.positions[rows].clone()
            return MicroBatch(inputs, labels, upload(positions, self._device), positions, rope, scale)

        starts = range(0, sequences, self._micro_batch_size)
        for first in range(0, len(starts), together):
            yield [micro_batch(start) for start in starts[first : first + together]]

"""Running one step's sequences through a pipeline."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_ext.distributed.world import World
from torchtitan_ext.engine.units import Direct, MicroBatch, Stage
from torchtitan_ext.parallel.pipeline import make_schedule
from torchtitan_ext.training.executor import Executor


class _ScheduledStage(nn.Module):
    """A stage as a schedule calls it, with the number of the micro-batch.

    It also hides FSDP from the schedule, which would keep the whole stage's weights and gradients gathered on the
    device until the last micro-batch, and so undo both sharding and offload.
    """

    def __init__(self, stage: Stage, batches: list[MicroBatch]) -> None:
        super().__init__()
        self.stage = stage
        self.batches = batches

    def forward(self, hidden: Tensor, number: Tensor) -> Tensor:
        return self.stage(hidden if self.stage.index else None, Direct([self.batches[int(number)]]))


class PipelineExecutor(Executor):
    """Stage i is on rank i modulo the pipeline's degree. `hidden` is a meta tensor like those between stages."""

    def __init__(
        self,
        stages: Sequence[Stage],
        rope: Tensor,
        hidden: Tensor,
        micro_batches: int,
        schedule: str,
        world: World,
    ) -> None:
        super().__init__(stages, rope, micro_batch_size=len(hidden), micro_batches_together=micro_batches)
        self._hidden = hidden
        self._layout = world.layout
        self._group = world.mesh.get_group("pipeline")
        self._last_index = len(stages) * world.layout.pipeline - 1
        self._batches: list[MicroBatch] = []
        scheduled = {stage.index: _ScheduledStage(stage, self._batches) for stage in stages}
        self._schedule = make_schedule(schedule, scheduled, hidden, micro_batches, world)

    def _train(self, group: Sequence[MicroBatch]) -> Tensor:
        self._batches[:] = group
        numbers = torch.arange(len(group))
        inputs = [numbers] if self.stages[0].index == 0 else []
        losses: list[Tensor] = []
        self._schedule.step(*inputs, target=numbers, losses=losses, return_outputs=False, number=numbers)
        self._batches.clear()
        return sum((loss.detach() for loss in losses), torch.zeros((), device=self._device))

    def _evaluate(self, batch: MicroBatch) -> Tensor:
        """Without the schedule, whose buffers have the shape of a training batch."""
        sequences, tokens = batch.inputs.shape
        for stage in self.stages:
            hidden = None
            if stage.index > 0:
                shape = (sequences, tokens // self._layout.tensor, self._hidden.shape[-1])
                hidden = torch.empty(shape, dtype=self._hidden.dtype, device=self._device)
                dist.recv(hidden, group=self._group, group_src=(stage.index - 1) % self._layout.pipeline)
            output = stage(hidden, Direct([batch]))
            if stage.index == self._last_index:
                return output
            dist.send(output.contiguous(), group=self._group, group_dst=(stage.index + 1) % self._layout.pipeline)
        return torch.zeros((), device=self._device)

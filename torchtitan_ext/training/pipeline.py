"""Running one step's sequences through a pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_ext.distributed.world import World
from torchtitan_ext.engine.loss import MicroBatch
from torchtitan_ext.engine.routes import Direct, Stage
from torchtitan_ext.models.chain import HIDDEN
from torchtitan_ext.parallel.pipeline import make_schedule
from torchtitan_ext.training.executor import Executor

Borders = Mapping[int, Mapping[str, int]]  # by a stage's index: the widths of the tensors that enter it


class _ScheduledStage(nn.Module):
    """A stage as a schedule calls it, with the number of the micro-batch.

    It also hides FSDP from the schedule, which would keep the whole stage's weights and gradients gathered on the
    device until the last micro-batch, and so undo both sharding and offload.
    """

    def __init__(self, stage: Stage, batches: list[MicroBatch], borders: Borders) -> None:
        super().__init__()
        self.stage = stage
        self.batches = batches
        self._received, self._sent = borders.get(stage.index, {}), borders.get(stage.index + 1, {})

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        return self.run(received if self.stage.index else None, self.batches[int(number)])

    def run(self, received: Tensor | None, batch: MicroBatch) -> Tensor:
        """A bundle crosses from one stage to the next as one tensor, with its parts side by side."""
        bundle: dict[str, Any] = {HIDDEN: received}
        if received is not None and len(self._received) > 1:
            parts = received.split(list(self._received.values()), dim=-1)
            bundle = {name: part.contiguous() for name, part in zip(self._received, parts, strict=True)}
        hidden = bundle.pop(HIDDEN)
        route = Direct([batch], bundle)
        outputs = {HIDDEN: self.stage(hidden, route), **route.shared}
        return torch.cat([outputs[name] for name in self._sent], dim=-1) if len(self._sent) > 1 else outputs[HIDDEN]


class PipelineExecutor(Executor):
    """Stage i is on rank i modulo the pipeline's degree.

    `hidden` is a meta tensor like those between stages, whose last dimension `borders` may give by stage.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        rope: Tensor,
        hidden: Tensor,
        micro_batches: int,
        schedule: str,
        world: World,
        borders: Borders | None = None,
    ) -> None:
        super().__init__(stages, rope, len(hidden), micro_batches)
        self._hidden = hidden
        self._layout = world.layout
        self._group = world.mesh.get_group("pipeline")
        self._last_index = len(stages) * world.layout.pipeline - 1
        self._batches: list[MicroBatch] = []
        self._widths = {index: sum(widths.values()) for index, widths in (borders or {}).items()}
        self._scheduled = {stage.index: _ScheduledStage(stage, self._batches, borders or {}) for stage in stages}
        self._schedule = make_schedule(schedule, self._scheduled, hidden, micro_batches, world, self._widths)

    def _train(self, group: Sequence[MicroBatch]) -> Tensor:
        self._batches[:] = group
        numbers = torch.arange(len(group))
        inputs = [numbers] if self.stages[0].index == 0 else []
        losses: list[Tensor] = []
        self._schedule.step(*inputs, target=numbers, losses=losses, return_outputs=False, number=numbers)
        self._batches.clear()
        return sum((loss.detach() for loss in losses), torch.zeros((), device=self._device))

    def _evaluate(self, batch: MicroBatch) -> Tensor:
        """This goes without the schedule, whose buffers have the shape of a training batch."""
        sequences, tokens = batch.inputs.shape
        for stage in self.stages:
            hidden = None
            if stage.index > 0:
                shape = (
                    sequences,
                    tokens // self._layout.tensor,
                    self._widths.get(stage.index, self._hidden.shape[-1]),
                )
                hidden = torch.empty(shape, dtype=self._hidden.dtype, device=self._device)
                dist.recv(hidden, group=self._group, group_src=(stage.index - 1) % self._layout.pipeline)
            output = self._scheduled[stage.index].run(hidden, batch)
            if stage.index == self._last_index:
                return output
            dist.send(output.contiguous(), group=self._group, group_dst=(stage.index + 1) % self._layout.pipeline)
        return torch.zeros((), device=self._device)

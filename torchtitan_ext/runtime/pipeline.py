"""Pipeline parallel, on the schedules of torch.distributed.pipelining."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B

from torchtitan_ext.distributed.world import World
from torchtitan_ext.runtime.runner import Runner
from torchtitan_ext.runtime.units import Direct, MicroBatch, Stage

SCHEDULES: dict[str, Any] = {"1F1B": Schedule1F1B, "GPipe": ScheduleGPipe, "Interleaved1F1B": ScheduleInterleaved1F1B}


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


def _connect_neighbours(group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL makes a group's communicator at its first batch of sends and receives, and needs every rank there.

    A schedule that is given its shapes leaves that to the middle of a step, where the ranks may not all meet.
    """
    rank, ranks = group.rank(), group.size()
    transfers = [
        dist.P2POp(transfer, torch.zeros(1, device=device), group=group, group_peer=peer)
        for peer in sorted({(rank - 1) % ranks, (rank + 1) % ranks})
        for transfer in (dist.isend, dist.irecv)
    ]
    for work in dist.batch_isend_irecv(transfers):
        work.wait()


class PipelineRunner(Runner):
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
        _connect_neighbours(self._group, world.device)
        self._last_index = len(stages) * world.layout.pipeline - 1
        self._batches: list[MicroBatch] = []
        number = torch.empty(1, dtype=torch.int64, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        scheduled = [
            PipelineStage(
                _ScheduledStage(stage, self._batches),
                stage.index,
                self._last_index + 1,
                world.device,
                # Given, so that no trial forward is run to find them: it would add to the loss's gradients.
                input_args=hidden.detach().requires_grad_() if stage.index else number,
                output_args=loss if stage.index == self._last_index else hidden.detach().requires_grad_(),
                group=self._group,
            )
            for stage in stages
        ]
        self._schedule = SCHEDULES[schedule](
            scheduled if len(scheduled) > 1 else scheduled[0],
            micro_batches,
            loss_fn=lambda loss, _: loss,
            scale_grads=False,
        )

    def _train(self, group: Sequence[MicroBatch]) -> Tensor:
        self._batches[:] = group
        numbers = torch.arange(len(group))
        inputs = [numbers] if self._stages[0].index == 0 else []
        losses: list[Tensor] = []
        self._schedule.step(*inputs, target=numbers, losses=losses, return_outputs=False, number=numbers)
        self._batches.clear()
        return sum((loss.detach() for loss in losses), torch.zeros((), device=self._device))

    def _evaluate(self, batch: MicroBatch) -> Tensor:
        """Without the schedule, whose buffers have the shape of a training batch."""
        sequences, tokens = batch.inputs.shape
        for stage in self._stages:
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

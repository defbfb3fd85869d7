"""Pipeline parallel, on the schedules of torch.distributed.pipelining."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B

from torchtitan_ext.distributed.world import World

SCHEDULES: dict[str, Any] = {"1F1B": Schedule1F1B, "GPipe": ScheduleGPipe, "Interleaved1F1B": ScheduleInterleaved1F1B}


def make_schedule(
    name: str,
    stages: Mapping[int, nn.Module],
    hidden: Tensor,
    micro_batches: int,
    world: World,
    widths: Mapping[int, int] | None = None,
) -> Any:
    """A schedule of this rank's `stages`, by index. The first takes a micro-batch's number; the last returns its loss.

    What a stage receives is like the meta tensor `hidden`, unless `widths` has another last dimension for its index.
    """

    def input_of(index: int) -> Tensor:
        return hidden.new_empty(*hidden.shape[:-1], (widths or {}).get(index, hidden.shape[-1])).requires_grad_()

    group, count = world.mesh.get_group("pipeline"), len(stages) * world.layout.pipeline
    _connect_neighbours(group, world.device)
    number = torch.empty(1, dtype=torch.int64, device="meta")
    loss = torch.empty((), device="meta", requires_grad=True)
    scheduled = [
        PipelineStage(
            stage,
            index,
            count,
            world.device,
            # Given, so that no trial forward is run to find them: it would add to the loss's gradients.
            input_args=input_of(index) if index else number,
            output_args=loss if index == count - 1 else input_of(index + 1),
            group=group,
        )
        for index, stage in stages.items()
    ]
    return SCHEDULES[name](
        scheduled if len(scheduled) > 1 else scheduled[0],
        micro_batches,
        loss_fn=lambda loss, _: loss,
        scale_grads=False,
    )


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

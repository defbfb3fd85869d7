"""This rank's place among the others: its device, its process groups and its meshes."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from torchtitan_ext.distributed import internals
from torchtitan_ext.distributed.layout import Layout
from torchtitan_ext.errors import UserError

MESH_DIMS = ("pipeline", "replicate", "shard", "tensor")


@contextlib.contextmanager
def process_group(device: torch.device, timeout_seconds: float) -> Iterator[None]:
    """Join torchrun's other ranks, or be the only one. A group that the caller has made already is left alone."""
    if dist.is_initialized():
        yield
        return
    join_process_group(device, timeout_seconds)
    yield
    dist.destroy_process_group()  # not after an error, when it could wait for ranks that are stuck


def join_process_group(device: torch.device, timeout_seconds: float) -> None:
    """Make the default process group, unless there is one. It is never destroyed."""
    if dist.is_initialized():
        return
    backend, timeout = "gloo", timedelta(seconds=timeout_seconds)
    if device.type != "cpu":  # host tensors still need gloo
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    if "RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        dist.init_process_group(backend, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    probe_collectives(device, min(timeout_seconds, 120))


def probe_collectives(device: torch.device, timeout_seconds: float) -> None:
    """Try one all-reduce on the device, and give up in time: the first one hangs on some consumer cards."""
    if device.type == "cpu" or dist.get_world_size() == 1:
        return
    outcome: Future[float] = Future()

    def count_ranks() -> None:
        try:
            torch.accelerator.set_device_index(device.index)
            count = torch.ones(1, device=device)
            dist.all_reduce(count)
            outcome.set_result(count.item())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=count_ranks, daemon=True).start()
    with contextlib.suppress(TimeoutError):
        if outcome.result(timeout_seconds) == dist.get_world_size():
            return
    raise UserError(
        f"The GPUs could not add up one number in {timeout_seconds:g} s. On consumer cards the usual cause is "
        "peer-to-peer access: run again with NCCL_P2P_DISABLE=1. NCCL_DEBUG=INFO shows what NCCL tried."
    )


class World:
    def __init__(self, device: torch.device, layout: Layout) -> None:
        self.device = device
        self.layout = layout
        self.rank = dist.get_rank()
        degrees = tuple(getattr(layout, dim) for dim in MESH_DIMS)
        self.mesh = init_device_mesh(device.type, degrees, mesh_dim_names=MESH_DIMS)
        self.weight_mesh = self.mesh["shard"]  # the ranks that hold the parts of one weight, in one dimension
        if layout.shard > 1 and layout.tensor > 1:
            shape = (layout.pipeline * layout.replicate, layout.shard * layout.tensor)
            self.weight_mesh = init_device_mesh(device.type, shape, mesh_dim_names=("copies", "parts"))["parts"]
        self.context_group: dist.ProcessGroup | None = None  # the ranks that hold the parts of one sequence
        if layout.context > 1:
            ranks = torch.arange(layout.ranks).view(-1, layout.context, layout.tensor).mT.flatten(0, 1)
            self.context_group = dist.new_subgroups_by_enumeration(ranks.tolist())[0]

    def index(self, dim: str) -> int:
        return self.mesh.get_local_rank(dim)

    def group(self, dim: str) -> dist.ProcessGroup | None:
        """The ranks that differ from this one along `dim` alone, or None if there are none."""
        return self.mesh.get_group(dim) if getattr(self.layout, dim) > 1 else None

    @property
    def data_rank(self) -> int:
        return (self.index("replicate") * self.layout.shard + self.index("shard")) // self.layout.context

    @property
    def fsdp_mesh(self) -> DeviceMesh:
        return self.mesh["replicate", "shard"] if self.layout.replicate > 1 else self.mesh["shard"]

    def gather(self, **numbers: float) -> dict[str, list[float]]:
        """Every rank's value of each number. It goes between the hosts, so the device is not involved."""
        mine = torch.tensor(list(numbers.values()), dtype=torch.float64)
        everyone = [torch.empty_like(mine) for _ in range(self.layout.ranks)]
        dist.all_gather(everyone, mine)
        return dict(zip(numbers, torch.stack(everyone, dim=1).tolist(), strict=True))

    def set_timeout(self, seconds: float) -> None:
        for group in (None, *self.mesh.get_all_groups(), self.weight_mesh.get_group(), self.context_group):
            internals.set_timeout(group, timedelta(seconds=seconds))

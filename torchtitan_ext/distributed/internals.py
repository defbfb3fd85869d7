"""Every use of torch.distributed's private state. A test fails by name when torch moves one."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

NEWEST_TESTED_TORCH = (2, 14)

Upload = Callable[[list[Tensor]], tuple[list[Tensor], torch.Event]]
OnSideStream = Callable[[], AbstractContextManager[torch.Event]]


def set_timeout(group: dist.ProcessGroup | None, timeout: timedelta) -> None:
    with warnings.catch_warnings(action="ignore"):  # about backends that have no timeout to set
        public = getattr(dist, "set_timeout", None)  # from torch 2.14
        (public or dist.distributed_c10d._set_pg_timeout)(timeout, group)


def overlap_tensor_parallel_collectives(group: dist.ProcessGroup) -> None:
    """Have inductor split each all-gather and reduce-scatter, and interleave it with its matmul."""
    import torch._inductor.config
    from torch.distributed._symmetric_memory import enable_symm_mem_for_group

    with warnings.catch_warnings(action="ignore"):  # it is called deprecated, but inductor skips groups without it
        enable_symm_mem_for_group(group.group_name)
    torch._inductor.config._micro_pipeline_tp = True


class FSDPParameter:
    """One parameter as FSDP2 manages it."""

    def __init__(self, managed: Any) -> None:
        self._managed = managed

    @property
    def sharded(self) -> nn.Parameter:
        """A DTensor."""
        return self._managed.sharded_param

    @property
    def gathered(self) -> nn.Parameter:
        """What the module computes with. It exists from the first gather on; its storage comes and goes."""
        return self._managed.unsharded_param

    @property
    def padded_shape(self) -> torch.Size:
        """The shard's shape with the rows that make it equal on all ranks."""
        return self._managed.padded_sharded_param_size

    def laid_out_alike(self, local: Tensor) -> DTensor:
        """With `local` as this rank's part, of any dtype. `from_local` would move it to the mesh's device."""
        spec = self._managed.sharded_param._spec
        spec = replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
        return DTensor(local, spec, requires_grad=False)

    def scale_over(self, mesh: DeviceMesh) -> None:
        """Give a wrapper's `fsdp_pre_all_gather` this mesh, over which float8 agrees on a scale."""
        managed = type(self._managed)
        self._managed.__class__ = type(managed.__name__, (managed,), {"shard_mesh_from_root": mesh})

    @property
    def is_wrapped(self) -> bool:
        """Whether the shard is a wrapper, such as float8's, that changes what is gathered."""
        return hasattr(self._managed._sharded_local_tensor, "fsdp_pre_all_gather")

    def adopt(self, padded: Tensor) -> None:
        """Make the flat tensor `padded` the shard's storage. `to_empty` would allocate its own, and untie weights."""
        managed = self._managed
        if self.is_wrapped:
            template = managed._sharded_local_tensor
            (inner,), context = template.__tensor_flatten__()
            padded = type(template).__tensor_unflatten__({inner: padded}, context, padded.shape, padded.stride())
        local = padded.view(self.padded_shape)[: managed.sharded_size[0]]
        managed.sharded_param = nn.Parameter(managed.to_sharded_dtensor(local), self.sharded.requires_grad)
        managed._sharded_param_data = padded
        managed._setattr_on_modules(managed.sharded_param)


class FSDPGroup:
    """The parameters that FSDP2 gathers together, with hooks on the moments that its own API does not offer."""

    def __init__(self, module: nn.Module) -> None:
        state = module._get_fsdp_state()  # type: ignore[operator]
        self._state = state
        groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has just the one
        (self._group,) = [state._fsdp_param_group] if groups is None else groups or [None]
        managed = [] if self._group is None else self._group.fsdp_params
        self.parameters = [FSDPParameter(parameter) for parameter in managed]

    def make_root(self) -> None:
        """Now, and not at the first forward, which might be that of a module inside."""
        self._state._lazy_init()

    def prefetch(self) -> None:
        self._group._prefetch_unshard(self._group, "forward")

    def gather(self) -> None:
        self._group.unshard()
        self._group.wait_for_unshard()

    def release(self) -> None:
        """Free the gathered weights, also if they were prefetched and never used."""
        if self.has_begun_gather:
            self._group.wait_for_unshard()
            self._group._to_sharded()

    def at_end_of_backward(self, hook: Callable[[], None]) -> None:
        """Call `hook` once the whole model's backward pass is over."""
        group, finalize = self._group, self._group.finalize_backward

        def finalize_backward() -> None:
            hook()
            finalize()

        group.finalize_backward = finalize_backward

    def before_gather(self, hook: Callable[[], torch.Event | None]) -> None:
        """Call `hook` before the shards are read, for a prefetch too. The read waits for the event it returns."""
        group, start, finish = self._group, self._group.unshard, self._group.wait_for_unshard
        awaited: list[torch.Event] = []

        def unshard(*args: Any, **kwargs: Any) -> None:
            if (event := hook()) is not None:
                group._wait_all_gather_streams_on_event(event)
                awaited.append(event)
            start(*args, **kwargs)

        def wait_for_unshard() -> None:
            while awaited:  # on one rank, the read is made here
                group.device_handle.current_stream().wait_event(awaited.pop())
            finish()

        group.unshard, group.wait_for_unshard = unshard, wait_for_unshard

    @property
    def is_gathering(self) -> bool:
        """Whether the shards may be read at any time from now, until `after_gather`."""
        return self._group._all_gather_result is not None

    @property
    def has_begun_gather(self) -> bool:
        return self.is_gathering or self._group.is_unsharded

    def after_gather(self, hook: Callable[[], None]) -> None:
        """Call `hook` once the compute stream has waited for the shards to be read."""
        group, finish = self._group, self._group.wait_for_unshard

        def wait_for_unshard() -> None:
            was_gathering = self.is_gathering
            finish()
            if was_gathering:
                hook()

        group.wait_for_unshard = wait_for_unshard

    def after_first_gather(self, hook: Callable[[], None]) -> None:
        group, finish = self._group, self._group.wait_for_unshard
        pending = [hook]

        def wait_for_unshard() -> None:
            finish()
            if pending:
                pending.pop()()

        group.wait_for_unshard = wait_for_unshard

    def after_backward(self, hook: Callable[[], None]) -> None:
        """Call `hook` when the group's gradients are complete and its weights freed. It may be called again."""
        group, post_backward = self._group, self._group.post_backward

        def post_backward_then_hook(*args: Any, **kwargs: Any) -> None:
            post_backward(*args, **kwargs)
            hook()

        group.post_backward = post_backward_then_hook

    def prefetch_without_peers(self, upload: Upload) -> None:
        """With nobody to gather from, FSDP2 copies host shards in only when they are needed. Start at the prefetch."""
        group, start, finish = self._group, self._group.unshard, self._group.wait_for_unshard
        on_host = [parameter._sharded_param_data for parameter in group.fsdp_params]
        in_flight: list[tuple[list[Tensor], torch.Event]] = []

        def point_at(shards: list[Tensor]) -> None:
            for parameter, shard in zip(group.fsdp_params, shards, strict=True):
                parameter._sharded_param_data = shard

        def unshard(*args: Any, **kwargs: Any) -> None:
            start(*args, **kwargs)
            if group._all_gather_result is not None and not in_flight:
                in_flight.append(upload(on_host))

        def wait_for_unshard() -> None:
            if in_flight:
                on_device, arrived = in_flight.pop()
                group.device_handle.current_stream().wait_event(arrived)
                point_at(on_device)
            finish()
            point_at(on_host)

        group.unshard, group.wait_for_unshard = unshard, wait_for_unshard

    # With nobody to gather from, FSDP2 still copies each shard, in forward and again in backward. For LoRA that is
    # nearly half of all the bytes between the matmuls. Where the copy casts nothing, these two do without it.

    def compute_on_shards(self) -> None:
        """For shards on the device that are whole weights: the module computes with them where they lie."""
        for parameter in self._group.fsdp_params:  # FSDP2 then has no memory of its own for them, so it frees none
            whole = parameter._sharded_param_data.view(parameter.sharded_size).data
            parameter._unsharded_param = nn.Parameter(whole, parameter.sharded_param.requires_grad)
        self._skip_copies()

    def upload_in_place(self, on_side_stream: OnSideStream) -> None:
        """For shards on the host: from the prefetch on, each goes straight to where the module will read it."""
        self._skip_copies()
        group, start, finish = self._group, self._group.unshard, self._group.wait_for_unshard
        in_flight: list[torch.Event] = []

        def unshard(*args: Any, **kwargs: Any) -> None:
            start(*args, **kwargs)
            if group._all_gather_result is None or in_flight:
                return
            for parameter in group.fsdp_params:
                shard = parameter._sharded_param_data
                parameter.init_all_gather_outputs([shard.numel()], [shard.dtype], 1, group.device)
                parameter.alloc_all_gather_outputs()
                parameter.init_unsharded_param()
            with on_side_stream() as arrived:
                for parameter in group.fsdp_params:  # through `data`, or autograd would refuse the weight as changed
                    parameter.all_gather_outputs[0].data.copy_(parameter._sharded_param_data, non_blocking=True)
            in_flight.append(arrived)

        def wait_for_unshard() -> None:
            if in_flight:
                group.device_handle.current_stream().wait_event(in_flight.pop())
            finish()

        group.unshard, group.wait_for_unshard = unshard, wait_for_unshard

    def _skip_copies(self) -> None:
        """Hand the module its gathered parameters, and let FSDP2 finish a gather that seems to have none."""
        group, finish = self._group, self._group.wait_for_unshard

        def wait_for_unshard() -> None:
            parameters = group.fsdp_params
            if group._all_gather_result is not None:
                for parameter in parameters:
                    parameter.to_unsharded()
            group.fsdp_params = []
            try:
                finish()
            finally:
                group.fsdp_params = parameters

        group.wait_for_unshard = wait_for_unshard

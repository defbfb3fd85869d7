"""Every use of torch.distributed's private state. A test fails by name when torch moves one."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import is_dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_collectives import AllGatherResult, DefaultAllGather
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState
from torch.distributed.tensor import DTensor

from torchtitan_ext.machine.bus import DeviceMirror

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

    def gather_into(self, flat: Tensor) -> None:
        """For a shard that is the whole weight: make `gathered` a view of `flat`, which FSDP2 will never free."""
        managed, whole = self._managed, flat.view(self._managed.sharded_size)
        managed.all_gather_outputs = [flat]
        managed.init_unsharded_param()  # it begins at the start of the storage, so only its layout is of use
        managed.all_gather_outputs = []
        if isinstance(self.gathered, DTensor):
            whole = DTensor(whole, self.gathered._spec, requires_grad=False)
        managed._unsharded_param = nn.Parameter(whole, self.sharded.requires_grad)


class _GatherInComputeMemory(DefaultAllGather):
    """CUDA's allocator has a pool for each stream. That of FSDP2's gathers would keep two units' worth to itself."""

    compute_stream: Any = None

    def allocate(self, size: Any, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        module = torch.get_device_module(device)
        module.current_stream().wait_stream(self.compute_stream)  # which may still be using that memory
        with module.stream(self.compute_stream):
            return super().allocate(size, dtype=dtype, device=device)


class FSDPGroup:
    """The parameters that FSDP2 gathers together, with hooks on the moments that its own API does not offer."""

    def __init__(self, module: nn.Module) -> None:
        state = module._get_fsdp_state()  # type: ignore[operator]
        self._state = state
        groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has just the one
        (self._group,) = [state._fsdp_param_group] if groups is None else groups or [None]
        managed = [] if self._group is None else self._group.fsdp_params
        self.parameters = [FSDPParameter(parameter) for parameter in managed]
        self._before_gather: list[Callable[[], torch.Event | None]] = []
        self._after_gather: list[Callable[[], None]] = []
        self._after_first_gather: list[Callable[[], None]] = []
        self._after_backward: list[Callable[[], None]] = []
        self._awaited: list[torch.Event] = []
        self._keeps_memory = False
        if (group := self._group) is not None:  # the work itself, which a rank with no peers does otherwise
            self._all_gather = group._all_gather_comm = _GatherInComputeMemory()
            self._start_gather, group.unshard = group.unshard, self._unshard
            self._finish_gather, group.wait_for_unshard = group.wait_for_unshard, self._wait_for_unshard
            self._end_backward, group.post_backward = group.post_backward, self._post_backward

    def _unshard(self, async_op: bool = False) -> None:
        for hook in reversed(self._before_gather):
            if (event := hook()) is not None:
                self._group._wait_all_gather_streams_on_event(event)
                self._awaited.append(event)
        self._all_gather.compute_stream = self._compute_stream()
        self._start_gather(async_op)

    def _wait_for_unshard(self) -> None:
        while self._awaited:  # on one rank, the shards are read on this stream
            self._await(self._awaited.pop())
        was_gathering = self.is_gathering
        self._finish_gather()
        while self._after_first_gather:
            self._after_first_gather.pop(0)()
        for hook in self._after_gather if was_gathering else ():
            hook()

    def _post_backward(self, *unused: object) -> None:
        self._end_backward()
        for hook in self._after_backward:
            hook()

    def _await(self, event: torch.Event) -> None:
        self._compute_stream().wait_event(event)

    def _compute_stream(self) -> Any:
        return self._group.device_handle.current_stream(self._group.device.index)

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

    def keep_memory(self) -> None:
        """From now on a release frees nothing, and each gather fills the same memory."""
        self._keeps_memory = True
        for parameter in self._group.fsdp_params:
            parameter.free_unsharded_param = lambda: None

    def before_release(self, hook: Callable[[], None]) -> None:
        """Call `hook` before the gathered weights are freed. It may also be called when there are none."""
        self._precede("_to_sharded", hook)

    def before_backward(self, hook: Callable[[], None]) -> None:
        """Call `hook` when a backward pass reaches the module's output."""
        self._precede("pre_backward", hook)

    def _precede(self, method: str, hook: Callable[[], None]) -> None:
        work = getattr(self._group, method)

        def hook_then_work(*args: Any) -> None:
            hook()
            work(*args)

        setattr(self._group, method, hook_then_work)

    def begin_backward(self) -> None:
        """From within a backward pass, which may have reached the module by another way than its output."""
        if self._group._training_state is TrainingState.IDLE:
            self._state._pre_backward(None)

    @property
    def has_begun_backward(self) -> bool:
        """Whether the whole model has, and has not ended it."""
        return self._state._state_ctx.post_backward_final_callback_queued

    def abandon_pass(self) -> bool:
        """End the whole model's forward or backward pass, if an error has left it in one. It frees no weights."""
        context = self._state._state_ctx
        if not self.has_begun_backward and all(s._training_state is TrainingState.IDLE for s in context.all_states):
            return False
        for state in context.all_states:
            state._training_state = TrainingState.IDLE
            if (group := state._fsdp_param_group) is not None:
                group._training_state = TrainingState.IDLE
                group._post_forward_indices.clear()
        self._state._comm_ctx.post_forward_order.clear()
        context.iter_forward_root, context.post_backward_final_callback_queued = None, False
        return True

    def at_end_of_backward(self, hook: Callable[[], None]) -> None:
        """Call `hook` once the whole model's backward pass is over."""
        self._precede("finalize_backward", hook)

    def before_gather(self, hook: Callable[[], torch.Event | None]) -> None:
        """Call `hook` before the shards are read, for a prefetch too. The read waits for the event it returns."""
        self._before_gather.append(hook)

    @property
    def is_gathering(self) -> bool:
        """Whether the shards may be read at any time from now, until `after_gather`."""
        return self._group._all_gather_result is not None

    @property
    def has_begun_gather(self) -> bool:
        return self.is_gathering or self._group.is_unsharded

    def after_gather(self, hook: Callable[[], None]) -> None:
        """Call `hook` once the compute stream has waited for the shards to be read."""
        self._after_gather.append(hook)

    def after_first_gather(self, hook: Callable[[], None]) -> None:
        self._after_first_gather.append(hook)

    def after_backward(self, hook: Callable[[], None]) -> None:
        """Call `hook` when the group's gradients are complete and its weights freed. It may be called again."""
        self._after_backward.append(hook)

    def prefetch_without_peers(self, upload: Upload) -> None:
        """With nobody to gather from, FSDP2 copies host shards in only when they are needed. Start at the prefetch."""
        group, start, finish = self._group, self._start_gather, self._finish_gather
        on_host = [parameter._sharded_param_data for parameter in group.fsdp_params]
        in_flight: list[tuple[list[Tensor], torch.Event]] = []

        def point_at(shards: list[Tensor]) -> None:
            for parameter, shard in zip(group.fsdp_params, shards, strict=True):
                parameter._sharded_param_data = shard

        def unshard(async_op: bool) -> None:
            start(async_op)
            if group._all_gather_result is not None and not in_flight:
                in_flight.append(upload(on_host))

        def wait_for_unshard() -> None:
            if in_flight:
                on_device, arrived = in_flight.pop()
                self._await(arrived)
                point_at(on_device)
            finish()
            point_at(on_host)

        self._start_gather, self._finish_gather = unshard, wait_for_unshard

    # With nobody to gather from, FSDP2 still copies each shard, in forward and again in backward. For LoRA that is
    # nearly half of all the bytes between the matmuls, and its work for each parameter is a fifth of the host's time.
    # Where the copy casts nothing, these two do without both.

    def compute_on_shards(self) -> None:
        """For shards on the device that are whole weights: the module computes with them where they lie."""
        shards = [parameter._sharded_param_data.data for parameter in self._group.fsdp_params]
        self._gather_alone(shards, fill=lambda: None, free=lambda: None)

    def upload_in_place(self, on_side_stream: OnSideStream) -> None:
        """For shards on the host: from the prefetch on, they go straight to where the module will read them."""
        group = self._group
        mirror = DeviceMirror([parameter._sharded_param_data for parameter in group.fsdp_params], group.device)

        def upload() -> torch.Event:
            mirror.allocate()
            with on_side_stream() as arrived:
                mirror.upload()
            return arrived

        mirror.allocate()  # torch makes no view of a tensor that has no memory
        self._gather_alone(mirror.tensors, upload, mirror.free)
        mirror.free()

    def _gather_alone(
        self, flat: list[Tensor], fill: Callable[[], torch.Event | None], free: Callable[[], None]
    ) -> None:
        """Take the place of FSDP2's gather, which still says when. The module computes with views of `flat`."""
        group = self._group
        for parameter, memory in zip(self.parameters, flat, strict=True):
            parameter.gather_into(memory)
        show = _ModuleParameters(group.fsdp_params)

        def unshard(async_op: bool) -> None:
            is_needed = group.unshard_in_backward or group._training_state is not TrainingState.PRE_BACKWARD
            if is_needed and not self.has_begun_gather:
                group._all_gather_result = AllGatherResult(group._all_gather_output, fill(), None, [], [], [])

        def wait_for_unshard() -> None:
            if (result := group._all_gather_result) is None:
                return
            if result.all_gather_event is not None:
                self._await(result.all_gather_event)
            if group._training_state is not TrainingState.PRE_BACKWARD:
                show.follow_freezing()
            show.gathered()
            group._sharded_state, group._all_gather_result = ShardedState.UNSHARDED, None

        def to_sharded() -> None:
            if group._sharded_state is ShardedState.UNSHARDED:
                show.sharded()
                if not self._keeps_memory:
                    free()
                group._sharded_state = ShardedState.SHARDED

        def pre_forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
            is_entering = group._training_state is not TrainingState.FORWARD
            group._training_state = TrainingState.FORWARD
            self.gather()
            if not (is_entering and torch.is_grad_enabled()):
                return args, kwargs
            if kwargs or not _only_first_needs_gradient(args):
                return group._register_post_backward_hook(args, kwargs)
            return (_ThenCall.apply(args[0], group.post_backward), *args[1:]), kwargs

        def pre_backward(default_prefetch: bool, *unused: object) -> None:
            if group._training_state is not TrainingState.PRE_BACKWARD:
                group._training_state = TrainingState.PRE_BACKWARD
                self.gather()
                if default_prefetch:
                    group._backward_prefetch()

        def post_backward() -> None:  # the engine has taken the gradients
            group._training_state = TrainingState.POST_BACKWARD
            if group.reshard_after_backward:
                group._to_sharded()

        self._start_gather, self._finish_gather, self._end_backward = unshard, wait_for_unshard, post_backward
        group._to_sharded, group.pre_forward, group.pre_backward = to_sharded, pre_forward, pre_backward


def _only_first_needs_gradient(args: tuple[Any, ...]) -> bool:
    if not args or any(isinstance(each, (list, tuple, dict)) or is_dataclass(each) for each in args):
        return False
    first, *others = (isinstance(each, Tensor) and each.requires_grad for each in args)
    return first and not any(others)


class _ThenCall(torch.autograd.Function):
    """Calls `hook` once `x` has its gradient. FSDP2's own function searches the arguments, and takes longer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, hook: Callable[[], None]) -> Tensor:
        ctx.hook = hook
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.hook()
        return grad, None


class _ModuleParameters:
    """Sets the modules' parameters to their shards or to their gathered forms, with no call for each."""

    def __init__(self, managed: list[Any]) -> None:
        self._plain: list[tuple[dict[str, Any], str, Any]] = []
        self._others: list[Any] = []  # tied ones, and those of a module that watches its attributes
        self._managed = managed
        for parameter in managed:
            place = parameter._module_info
            if place.shared_modules or type(place.module).__setattr__ is not nn.Module.__setattr__:
                self._others.append(parameter)
            else:
                self._plain.append((place.module._parameters, place.param_name, parameter))

    def follow_freezing(self) -> None:
        for parameter in self._managed:
            if (is_trained := parameter.sharded_param.requires_grad) != parameter._unsharded_param.requires_grad:
                parameter._unsharded_param.requires_grad_(is_trained)

    def gathered(self) -> None:
        for parameters, name, parameter in self._plain:
            parameters[name] = parameter._unsharded_param
        for parameter in self._others:
            parameter._setattr_on_modules(parameter._unsharded_param)

    def sharded(self) -> None:
        for parameters, name, parameter in self._plain:
            parameters[name] = parameter.sharded_param
        for parameter in self._others:
            parameter._setattr_on_modules(parameter.sharded_param)

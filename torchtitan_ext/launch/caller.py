"""A run changes settings of its whole process. When that process is a caller's, this puts them back."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torchtitan_ext.launch.environment import allocator_defaults
from torchtitan_ext.machine.host import keeping_affinity

# What a run sets, unless the user has.
_VARIABLES = ("PYTORCH_ALLOC_CONF", "CUBLAS_WORKSPACE_CONFIG", "GLOO_SOCKET_IFNAME", "KINETO_LOG_LEVEL")


@contextmanager
def borrowed_process() -> Iterator[None]:
    with ExitStack() as stack:
        for name in set(_VARIABLES) - set(os.environ):
            stack.callback(os.environ.pop, name, None)
        os.environ.update(allocator_defaults(os.environ))  # before torch first touches a GPU
        stack.enter_context(keeping_affinity())
        stack.enter_context(_keeping_torchs_settings())
        yield


@contextmanager
def _keeping_torchs_settings() -> Iterator[None]:
    import torch
    import torch.distributed as dist

    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        if accelerator is not None:  # `torch.manual_seed` seeds every device
            module = torch.get_device_module(accelerator)
            for index in range(torch.accelerator.device_count()):
                stack.callback(module.set_rng_state, module.get_rng_state(index), index)
            if "LOCAL_RANK" not in os.environ:  # a rank stays on its own GPU, where its process group is
                stack.callback(_return_to_device, torch.accelerator.current_device_index())
        had_group = dist.is_initialized()
        try:
            yield
        finally:
            if not had_group and dist.is_initialized() and dist.get_world_size() == 1:  # a failed run leaves its own
                dist.destroy_process_group()


def _return_to_device(index: int) -> None:
    import torch

    if torch.accelerator.current_device_index() != index:  # choosing a GPU gives it a context, which takes memory
        torch.accelerator.set_device_index(index)

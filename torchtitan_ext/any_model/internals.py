"""What `offload_model` needs of the private state of tensors and autograd. A test fails by name when torch moves it."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


def is_in_backward() -> bool:
    """Whether autograd is running this code, as when a block is recomputed."""
    return torch._C._current_graph_task_id() != -1


def is_transforming() -> bool:
    """Whether this code runs under `torch.func`, or is being traced for TorchScript."""
    return torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def version_of(tensor: Tensor) -> int:
    return tensor._version


def shift_version(tensor: Tensor, amount: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (tensor._version + amount,))


def hooks_of(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def point_at(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor, or this rank's part of a DTensor, other memory."""
    (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).data = values


def without_subclass_functions() -> AbstractContextManager[object]:
    """In here, no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()

"""What would silently do nothing to an offloaded model, and is reported instead."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torchtitan_ext.errors import UserError

aten = torch.ops.aten


class AbsentGradient(Tensor):
    """The `grad` of a parameter from backward to the step. It has no values, but tells of any attempt to use them.

    Trainers take the norm of all gradients for their logs, so each gives an equal share of the true one.
    """

    share_of_norm: Callable[[], float]

    @staticmethod
    def __new__(cls, parameter: Tensor, share_of_norm: Callable[[], float]) -> "AbsentGradient":
        absent = Tensor._make_wrapper_subclass(cls, parameter.shape, dtype=parameter.dtype, device=parameter.device)
        absent.share_of_norm = share_of_norm
        return absent

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"AbsentGradient(size={tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, is_l2 = operator.overloadpacket, list(args[1:2]) in ([], [2])
        if name is aten._foreach_norm and is_l2:
            return [torch.linalg.vector_norm(gradient) for gradient in args[0]]
        if name is aten.linalg_vector_norm and is_l2:
            return torch.tensor(args[0].share_of_norm())
        if name in (aten.mul_, aten._foreach_mul_):
            warnings.warn(
                "clip_grad_norm_ and other scaling of `grad` have no effect on an offloaded model, whose gradients are "
                "in the optimizer. It clips to the max_norm that offload_model was given.",
                stacklevel=2,
            )
            return args[0] if name is aten.mul_ else None
        raise UserError(
            f"The gradients of an offloaded model are in its optimizer, so {name} cannot use them. Clip with "
            "offload_model's max_norm, read optimizer.grad_norm, and use no GradScaler."
        )


def reserve_for(optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor]) -> None:
    """Any other optimizer that has one of them will refuse to step."""
    _watch_all_optimizers()
    for parameter in parameters:
        parameter.offloaded_by = id(optimizer)  # type: ignore[attr-defined]


def is_offloaded(parameter: Tensor) -> bool:
    return hasattr(parameter, "offloaded_by")


@functools.cache
def _watch_all_optimizers() -> None:
    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if any(getattr(parameter, "offloaded_by", id(optimizer)) != id(optimizer) for parameter in parameters):
            raise UserError(
                f"This {type(optimizer).__name__} has parameters of an offloaded model, whose gradients it never "
                "gets. Use the optimizer that offload_model returned. With transformers' Trainer, pass it as "
                "optimizers=(optimizer, None)."
            )

    register_optimizer_step_pre_hook(check)

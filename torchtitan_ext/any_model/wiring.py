"""What the trainer's chain of units has by design, for a model whose forward may do anything.

The blocks are units, and the rest of the model is one more, the root. That stays on the device from the first use of
any of its weights to the end of backward, because models read such weights outside of their modules.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.utils.module_tracker import ModuleTracker

from torchtitan_ext.any_model.blocks import modules_outside
from torchtitan_ext.engine.fast.engine import FastEngine
from torchtitan_ext.errors import UserError
from torchtitan_ext.parallel.fsdp import ShardedUnit


def wire_forward(root: ShardedUnit, blocks: Sequence[ShardedUnit], dtype: torch.dtype) -> None:
    model, modules = cast(nn.Module, root.module), [cast(nn.Module, block.module) for block in blocks]
    root.group.make_root()
    for module in modules_outside(model, modules) if root.parameters else ():
        module.register_forward_pre_hook(lambda *_: root.group.gather(), prepend=module is not model)
    if callable(getattr(model, "generate", None)):
        register_fsdp_forward_method(model, "generate")

    # FSDP2's own prefetch would also run when a block is recomputed, and fetch one whose backward is over.
    tracker = ModuleTracker()
    for earlier, later in pairwise([root, *blocks]):
        prefetch = partial(_prefetch, later, tracker)
        cast(nn.Module, earlier.module).register_forward_pre_hook(prefetch)
    model.register_forward_hook(lambda *_: release(blocks))
    for block in blocks:
        block.group.at_end_of_backward(block.group.release)

    model.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)
    for module in modules:  # an fp32 buffer, such as a table of positions, may have widened the hidden state
        module.register_forward_pre_hook(lambda _, args: (*(_cast(x, dtype) for x in args[:1]), *args[1:]))
    # It is about weights that would not be gathered again for backward, and the root's stay.
    warnings.filterwarnings("ignore", re.escape(f"FSDP2-wrapped module ({type(model).__name__}) returned a view"))


def release(units: Sequence[ShardedUnit]) -> None:
    for unit in units:
        unit.group.release()


def _prefetch(unit: ShardedUnit, tracker: ModuleTracker, *_: object) -> None:
    if not tracker.is_bw:
        unit.group.prefetch()


def _cast_inputs(dtype: torch.dtype, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    inputs = {name: value if "label" in name else _cast(value, dtype) for name, value in kwargs.items()}
    return tuple(_cast(value, dtype) for value in args), inputs


def _cast(value: object, dtype: torch.dtype) -> object:
    return value.to(dtype) if isinstance(value, Tensor) and value.is_floating_point() else value


def wire_methods(
    model: nn.Module, own_class: type, engine: FastEngine, device: torch.device, zero_grad: Callable[[], None]
) -> None:
    """Those of `nn.Module` that would miss the engine. The class keeps its name, by which transformers knows it."""
    state_of = {id(each.fsdp.sharded): state for state in engine.states for each in state.unit.parameters}

    class Offloaded(type(model)):  # type: ignore[misc]
        def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
            for name, parameter in super().named_parameters(*args, **kwargs):
                with suppress(KeyError):
                    engine.host.await_unit(state_of[id(parameter)])
                yield name, parameter

        def zero_grad(self, set_to_none: bool = True) -> None:
            zero_grad()

        def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
            probe = torch.empty(0, dtype=engine.states[0].unit.placement.dtype, device=device)
            if ((wanted := convert(probe)).dtype, wanted.device) != (probe.dtype, probe.device):
                raise UserError(
                    f"An offloaded model stays as offload_model placed it, and cannot become {wanted.dtype} on "
                    f"{wanted.device}. optimizer.trained_weights() gives its weights, for a model that can."
                )
            return self

    if hasattr(model, "device") and "device" not in vars(model):  # transformers' way to ask where inputs go
        Offloaded.device = device
    for name in ("__name__", "__qualname__", "__module__"):
        setattr(Offloaded, name, getattr(own_class, name))
    model.__class__ = Offloaded

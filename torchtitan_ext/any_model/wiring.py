"""What the trainer's chain of units has by design, for a model whose forward may do anything.

The blocks are units, and the rest of the model is one more, the root. That stays on the device from the first use of
any of its weights to the end of backward, because models read such weights outside of their modules.
"""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import register_fsdp_forward_method

from torchtitan_ext.any_model.blocks import modules_outside
from torchtitan_ext.any_model.calls import tensors_in
from torchtitan_ext.any_model.internals import base_of, is_in_backward
from torchtitan_ext.any_model.parameters import NO_COPIES, GatheredWeight
from torchtitan_ext.any_model.precision import MixedPrecision
from torchtitan_ext.engine.fast.engine import FastEngine
from torchtitan_ext.errors import UserError
from torchtitan_ext.parallel.fsdp import ShardedUnit


def wire_forward(
    root: ShardedUnit,
    blocks: Sequence[ShardedUnit],
    dtype: torch.dtype,
    before_forward: Callable[[bool], None] = lambda is_whole_model: None,
) -> None:
    """`before_forward` is called as the loop enters the model, or a part of it."""
    model, modules = cast(nn.Module, root.module), [cast(nn.Module, block.module) for block in blocks]
    root.group.make_root()
    calls = _Calls(root, MixedPrecision(model, dtype), before_forward)
    for module in modules_outside(model, modules):
        module.register_forward_pre_hook(calls.before_root_module, prepend=module is not model)
        if module is not model and _has_parameters(module, recurse=False):
            module.register_forward_hook(calls.after_root_module)
    for module in modules[:1]:
        module.register_forward_pre_hook(calls.before_part, prepend=True)
    if callable(getattr(model, "generate", None)):
        register_fsdp_forward_method(model, "generate")

    # FSDP2's own prefetch would also run when a block is recomputed, and fetch one whose backward is over.
    for earlier, later in pairwise([root, *blocks]):
        cast(nn.Module, earlier.module).register_forward_pre_hook(partial(_prefetch, later))
    model.register_forward_hook(torch.compiler.disable(lambda *_: release(blocks)))
    for block, module in zip(blocks, modules, strict=True):
        block.group.at_end_of_backward(block.group.release)
        module.register_forward_pre_hook(calls.precision.round_hidden_state)
        # FSDP2 watches only the block's output. An auxiliary loss, or one that a hook takes, may never meet that.
        for inner in (each for each in module.modules() if each is module or _has_parameters(each, recurse=False)):
            inner.register_forward_hook(partial(_watch_results, block.group.begin_backward))
    for name in {type(each).__name__ for each in (model, *modules)}:  # `_watch_results` covers what it warns of
        warnings.filterwarnings("ignore", re.escape(f"FSDP2-wrapped module ({name}) returned a view"))

    class Wired(type(model)):  # type: ignore[misc]
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return calls.call_model(super().__call__, args, kwargs)

        def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
            """The loop gets the optimizer's, also while the root is gathered."""
            for name, each in super().named_parameters(*args, **kwargs):
                yield name, each.stored.sharded if isinstance(each, GatheredWeight) and not calls.is_in_model else each

    model.__class__ = _named_as(type(model), Wired)


class _Calls:
    """A loop may call the whole model, or only parts of it, as PEFT does."""

    def __init__(self, root: ShardedUnit, precision: MixedPrecision, before_forward: Callable[[bool], None]) -> None:
        self.precision, self.is_in_model = precision, False
        self._root, self._before_forward = root, before_forward

    def call_model(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._before_model((args, kwargs))
        was_in_model, self.is_in_model = self.is_in_model, True
        try:
            return call(*args, **kwargs)
        finally:
            self.is_in_model = was_in_model

    @torch.compiler.disable
    def _before_model(self, inputs: object) -> None:
        if self._is_from_the_loop:
            self._before_forward(True)
        self.precision.notice(inputs)

    @torch.compiler.disable
    def before_part(self, *_: object) -> None:
        if self._is_from_the_loop:
            self._before_forward(False)

    @torch.compiler.disable
    def before_root_module(self, module: nn.Module, args: tuple[Any, ...]) -> Any:
        if self._root.parameters:
            if not self._root.group.has_begun_gather:
                self.before_part()
            self._root.group.gather()
        if self.is_in_model or self.precision.is_on:
            return None
        self.precision.notice(args)
        is_layer = next(module.children(), None) is None and _has_parameters(module)
        return self.precision.cast(args) if is_layer else None  # this call has its `forward` already

    @torch.compiler.disable
    def after_root_module(self, module: nn.Module, args: object, output: object) -> None:
        if self._is_from_the_loop:  # another backward pass may release the root before this call's
            _watch_results(self._root.group.gather, module, args, output)

    @property
    def _is_from_the_loop(self) -> bool:
        return not self.is_in_model and not is_in_backward()


def release(units: Sequence[ShardedUnit]) -> None:
    for unit in units:
        unit.group.release()


@torch.compiler.disable
def _prefetch(unit: ShardedUnit, *_: object) -> None:
    if not is_in_backward():
        unit.group.prefetch()


def _has_parameters(module: nn.Module, recurse: bool = True) -> bool:
    return next(module.parameters(recurse), None) is not None


def _watch_results(hook: Callable[[], None], module: nn.Module, _: object, output: object) -> None:
    """Call `hook` before a backward pass goes through what the module returned, or left in an attribute."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or is_in_backward():
        return
    for tensor in tensors_in(output) + [each for each in vars(module).values() if isinstance(each, Tensor)]:
        if (node := base_of(tensor).grad_fn) is not None:  # a view loses its own node if it is changed in place
            node.register_prehook(lambda _: hook())


def wire_methods(
    model: nn.Module, own_class: type, engine: FastEngine, device: torch.device, zero_grad: Callable[..., None]
) -> None:
    """Replace the methods of `nn.Module` that would miss the engine."""

    class Offloaded(_without_copies(type(model), own_class)):  # type: ignore[misc]
        def zero_grad(self, set_to_none: bool = True) -> None:
            zero_grad() if set_to_none else zero_grad(False)

    probe = torch.empty(0, dtype=engine.states[0].unit.placement.dtype, device=device)
    for module in filter(_has_parameters, model.modules()):
        vars(module)["_apply"] = partial(_stay, module, probe)
        if isinstance(module, nn.RNNBase):  # cuDNN would move the weights to memory that no later gather fills
            vars(module)["flatten_parameters"] = lambda: None
    if hasattr(model, "device") and "device" not in vars(model):  # transformers' way to ask where inputs go
        Offloaded.device = device
    model.__class__ = _named_as(own_class, Offloaded)


def wire_blocks(own_classes: Mapping[nn.Module, type]) -> None:
    """Like blocks keep one class between them, so that `torch.compile` compiles them once."""
    subclass: Callable[[type, type], type] = cache(_without_copies)
    for block, own_class in own_classes.items():
        block.__class__ = subclass(type(block), own_class)


def _without_copies(sharded_class: type, own_class: type) -> type:
    class Uncopied(sharded_class):  # type: ignore[misc]
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return own_class(*args, **kwargs)  # as for a slice of a Sequential

        def __reduce_ex__(self, protocol: object) -> NoReturn:
            raise UserError(NO_COPIES)

        __deepcopy__ = __reduce_ex__

    return _named_as(own_class, Uncopied)


def _stay(module: nn.Module, probe: Tensor, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """In place of the `_apply` behind `to`, `half` and the like, which would swap the parameters for others."""
    if ((wanted := convert(probe)).dtype, wanted.device) != (probe.dtype, probe.device):
        raise UserError(
            f"An offloaded model stays as offload_model placed it, and cannot become {wanted.dtype} on "
            f"{wanted.device}. optimizer.trained_weights() gives its weights, for a model that can."
        )
    return module


def _named_as(namesake: type, subclass: type) -> type:
    """A class keeps its name, by which transformers knows it."""
    for name in ("__name__", "__qualname__", "__module__"):
        setattr(subclass, name, getattr(namesake, name))
    return subclass

"""Change what a module does without wrapping it, so that its parameters keep their names."""

import functools
from collections.abc import Collection

from torch import nn


def mix_in(module: nn.Module, mixin: type[nn.Module], **attributes: object) -> None:
    """Give `module` the methods of `mixin`, whose `super()` is the class that the module had."""
    module.__class__ = mixed(mixin, type(module))  # type: ignore[arg-type]
    vars(module).update(attributes)


@functools.cache  # one class for all blocks lets torch.compile reuse one graph
def mixed(mixin: type[nn.Module], base: type[nn.Module]) -> type[nn.Module]:
    return type(mixin.__name__ + base.__name__, (mixin, base), {})


def is_unaltered(module: nn.Module, known_types: Collection[type]) -> bool:
    """Whether a twin may do the module's work without calling it: an extension's hook or subclass would be skipped."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return type(module) in known_types and not any(hooks) and "forward" not in module.__dict__

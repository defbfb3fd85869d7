"""A stage of units, and the plain route through it. `fast/layer_major.py` has the other route."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan_ext.engine.loss import MicroBatch
from torchtitan_ext.models.chain import HIDDEN
from torchtitan_ext.models.units import Bundle, Route, Unit


class Stage(nn.Module):
    """A run of units, and FSDP's root: the whole model, or one pipeline stage of it."""

    def __init__(self, units: Sequence[Unit], index: int) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)
        self.index = index

    def forward(self, hidden: Tensor | None, route: Route) -> Tensor | None:
        for unit in self.units:
            hidden = unit(hidden, route)
        return hidden


class Direct:
    """One micro-batch, whose activations autograd keeps.

    The hidden state goes through each unit's `forward`, where FSDP hooks it. The rest of the bundle waits in `shared`.
    """

    def __init__(self, batches: Sequence[MicroBatch], shared: Bundle | None = None) -> None:
        (self._batch,) = batches
        self.shared = dict(shared or {})

    def run(self, unit: Unit, hidden: Tensor | None) -> Tensor:
        if not unit.spec.shares_tensors:
            return unit.compute(hidden, self._batch)
        reads = {name: self.shared[name] for name in unit.spec.reads if name != HIDDEN}
        inputs = {} if hidden is None else _in_step({HIDDEN: hidden, **reads})
        outputs = unit.propagate({name: inputs[name] for name in unit.spec.reads}, self._batch)
        self.shared |= _in_step({HIDDEN: inputs.get(HIDDEN), **outputs})
        return self.shared.pop(HIDDEN)


def _in_step(bundle: dict[str, Any]) -> dict[str, Tensor]:
    """The same tensors, whose gradients will pass at one moment.

    FSDP gathers a unit when its output's gradient arrives, and frees it when its input's leaves. No other gradient may
    enter the unit before the first, or still need its weights after the second.
    """
    return bundle if len(bundle) == 1 else dict(zip(bundle, _InStep.apply(*bundle.values()), strict=True))


class _InStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradients

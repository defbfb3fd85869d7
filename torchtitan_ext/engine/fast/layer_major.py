"""Layer-major accumulation: all micro-batches pass through a unit while it is gathered, and then through the next.

    the usual order   batch 0: unit 0, 1, 2, backward; batch 1: unit 0, 1, 2, backward    each batch gathers each unit
    layer-major       unit 0: batch 1, 0; unit 1: batch 0, 1; unit 2: ...; backward likewise    one gather for them all

Weights and gradients then cross the bus once per step. Between two units a micro-batch's bundle waits on the host,
so the device holds a few whatever the depth or the number of micro-batches. A block that keeps only that input is
recomputed in backward. It may also keep its costly results on the host, or keep everything, which stays on the device.

Autograd and FSDP see none of this. They see a scalar that is passed from unit to unit (`_Link`), so FSDP's hooks gather
and free each unit once, as in a plain step. The link's backward runs the unit's real one for each micro-batch.

The device has room for three micro-batches: one that is computed, one that arrives and one that leaves. Each unit takes
them in the reverse of the previous unit's order, so that the last three need not leave, and are the next unit's first.
That holds for the hidden state. Any other tensor of the bundle waits on the host until its writer's backward.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.config.strategy import Keep
from torchtitan_ext.engine.fast.activation_offload import ActivationOffload, Offloaded
from torchtitan_ext.engine.fast.depths import MICRO_BATCHES_ON_DEVICE
from torchtitan_ext.engine.fast.unit_pass import RerunPass, UnitPass
from torchtitan_ext.engine.loss import MicroBatch
from torchtitan_ext.models.chain import HIDDEN, UnitSpec
from torchtitan_ext.models.units import Bundle, Unit
from torchtitan_ext.nn.lora import holding_dequantized

Backward = Callable[[], None]
Waiting = dict[str, dict[int, Offloaded]]  # tensors by their name in the bundle, and then by micro-batch


class LayerMajor:
    def __init__(
        self, batches: Sequence[MicroBatch], offload: ActivationOffload, keeps: Sequence[Keep] | None = None
    ) -> None:
        """`keeps` says what each block keeps for backward. By default that is its input."""
        self._keeps = keeps
        self._batches = batches
        self._offload = offload
        self._device = batches[0].inputs.device
        self._order = list(range(len(batches)))
        self._values: Waiting = {}  # what the units have written so far
        self._gradients: Waiting = {}  # of the tensors whose writer has not run backward yet
        self._passes: list[dict[int, UnitPass]] = []  # of the units that have run forward and not backward

    def run(self, unit: Unit, hidden: Tensor | None) -> Tensor:
        link = torch.zeros((), device=self._device, requires_grad=True) if hidden is None else hidden
        if unit.spec.gives_logits:
            return _Link.apply(link, lambda: (self._loss(unit), lambda: None))
        return _Link.apply(link, lambda: (link.clone(), self._forward(unit)))

    def _forward(self, unit: Unit) -> Backward:
        spec, keep = unit.spec, self._keep_of(unit.spec)
        inputs: Waiting = {name: self._values[name] for name in spec.reads}
        outputs: Waiting = {name: {} for name in spec.writes}
        self._values |= outputs
        kind = RerunPass if unit.can_rerun and keep == "input" else UnitPass
        passes = {
            number: kind(unit, batch, keep, {name: each[number] for name, each in inputs.items()}, self._offload)
            for number, batch in enumerate(self._batches)
        }
        self._passes.append(passes)
        # One micro-batch would gain too little for a whole dequantised block, and a whole graph would hold on to it.
        shares_weights = len(self._batches) > 1 and keep != "everything"
        sharing = partial(holding_dequantized, unit, inputs[spec.reads[0]][0].dtype) if shares_weights else nullcontext
        with sharing():
            for number, bundle in self._turns(spec, inputs, last_use=[HIDDEN] if keep == "everything" else []):
                self._pass_on_outputs(number, passes[number].forward(bundle), outputs)
        shared = [offloaded for name, each in outputs.items() if name != HIDDEN for offloaded in each.values()]

        def backward() -> None:
            self._passes.pop()
            with sharing():
                self._backward(spec, passes)
            for offloaded in shared:
                self._offload.release(offloaded)
            if not self._passes:
                self._offload.drain()

        return backward

    def _backward(self, spec: UnitSpec, passes: dict[int, UnitPass]) -> None:
        # The gradients of its outputs, and the sums so far for those inputs that later units have read too.
        names = [name for name in dict.fromkeys([*spec.writes, *spec.reads]) if name in self._gradients]
        arriving = {name: self._gradients.pop(name) for name in names}
        for number, gradients in self._turns(spec, arriving, last_use=names):
            passes[number].prefetch()
            self._prefetch_after(number, passes)
            found = passes.pop(number).backward({name: gradients[name] for name in names if name in spec.writes})
            found |= {name: gradients[name] + found[name] for name in names if name not in spec.writes}
            self._pass_on_gradients(number, found)
            del found

    def _loss(self, unit: Unit) -> Tensor:
        total = torch.zeros((), device=self._device)
        for number, bundle in self._turns(unit.spec, {HIDDEN: self._values[HIDDEN]}, last_use=[HIDDEN]):
            self._prefetch_after(number)
            hidden: Any = bundle[HIDDEN].detach().requires_grad_()
            with torch.enable_grad():
                loss = unit.compute(hidden, self._batches[number])
                loss.backward()
            total += loss
            self._pass_on_gradients(number, {HIDDEN: hidden.grad})
            del hidden, loss
        self._offload.drain()  # or the last block's output could stay for all of backward
        return total

    def _keep_of(self, spec: UnitSpec) -> Keep:
        if not spec.reads:  # a lookup's graph holds only token ids, so it need not be redone
            return "everything"
        return self._keeps[spec.layer] if self._keeps and spec.layer is not None else "input"

    def _turns(self, spec: UnitSpec, waiting: Waiting, last_use: Container[str]) -> Iterator[tuple[int, Bundle]]:
        """Each micro-batch's number with its tensors on the device, while those of the next are on their way."""
        if HIDDEN in spec.reads or HIDDEN in spec.writes:
            self._order.reverse()
        for turn, number in enumerate(self._order):
            bundle = {name: self._offload.take(each[number], name in last_use) for name, each in waiting.items()}
            for following in self._order[turn + 1 : turn + 2]:
                for each in waiting.values():
                    self._offload.prefetch(each[following])
            yield number, bundle
            bundle.clear()

    def _stays_on_device(self, name: str, number: int) -> bool:
        return name == HIDDEN and number in self._order[-MICRO_BATCHES_ON_DEVICE:]

    def _pass_on_outputs(self, number: int, bundle: Bundle, outputs: Waiting) -> None:
        for name, tensor in bundle.items():
            outputs[name][number] = self._offload.offload(tensor, self._stays_on_device(name, number))

    def _pass_on_gradients(self, number: int, gradients: Bundle) -> None:
        for name, gradient in gradients.items():
            offloaded = Offloaded(gradient) if self._stays_on_device(name, number) else self._offload.offload(gradient)
            self._gradients.setdefault(name, {})[number] = offloaded

    def _prefetch_after(self, number: int, passes: dict[int, UnitPass] | None = None) -> None:
        """Fetch what the next backward needs: this unit's for another micro-batch, or the previous unit's."""
        if number == self._order[-1]:
            for earlier in self._passes[-1:]:
                earlier[number].prefetch()
        elif passes is not None:
            passes[self._order[self._order.index(number) + 1]].prefetch()


class _Link(torch.autograd.Function):
    """Runs `forward`, which returns its result and what to run in backward."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, forward: Callable[[], tuple[Tensor, Backward]]) -> Tensor:
        result, ctx.run_backward = forward()
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.run_backward()
        return gradient, None

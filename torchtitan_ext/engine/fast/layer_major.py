"""Layer-major accumulation: all micro-batches pass through a unit while it is gathered, and then through the next.

    the usual order   batch 0: unit 0, 1, 2, backward; batch 1: unit 0, 1, 2, backward    each batch gathers each unit
    layer-major       unit 0: batch 1, 0; unit 1: batch 0, 1; unit 2: ...; backward likewise    one gather for them all

Weights and gradients then cross the bus once per step. Between two units a micro-batch's activation waits on the host,
so the device holds a few whatever the depth or the number of micro-batches. A block that keeps only that input is
recomputed in backward. It may also keep its costly results on the host, or keep everything, which stays on the device.

Autograd and FSDP see none of this. They see a scalar that is passed from unit to unit (`_Link`), so FSDP's hooks gather
and free each unit once, as in a plain step. The link's backward runs the unit's real one for each micro-batch.

The device has room for three micro-batches: one that is computed, one that arrives and one that leaves. Each unit takes
them in the reverse of the previous unit's order, so that the last three need not leave, and are the next unit's first.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import checkpoint, noop_context_fn

from torchtitan_ext.config.strategy import Keep
from torchtitan_ext.engine.fast.activation_offload import ActivationOffload, Offloaded
from torchtitan_ext.engine.fast.depths import MICRO_BATCHES_ON_DEVICE
from torchtitan_ext.engine.fast.kept_outputs import KeptOutputs
from torchtitan_ext.engine.units import EmbeddingUnit, LossUnit, MicroBatch, Unit
from torchtitan_ext.nn.lora import holding_dequantized
from torchtitan_ext.nn.recompute import is_attention, is_costly
from torchtitan_ext.nn.rerun import Rerun

Backward = Callable[[], None]

_KEPT_OPERATORS = {"attention": is_attention, "costly": is_costly}


class LayerMajor:
    def __init__(
        self, batches: Sequence[MicroBatch], offload: ActivationOffload, keeps: Sequence[Keep] | None = None
    ) -> None:
        """`keeps` is by block. By default each keeps its input."""
        self._keeps = keeps
        self._batches = batches
        self._offload = offload
        self._device = batches[0].inputs.device
        self._order = list(range(len(batches)))
        self._hidden: dict[int, Offloaded] = {}  # by micro-batch: the output of the last unit that ran forward
        self._gradients: dict[int, Offloaded] = {}  # likewise for backward
        self._blocks: list[dict[int, _BlockPass]] = []  # those that have run forward and not backward

    def run(self, unit: Unit, hidden: Tensor | None) -> Tensor:
        link = torch.zeros((), device=self._device, requires_grad=True) if hidden is None else hidden
        if isinstance(unit, EmbeddingUnit):
            return _Link.apply(link, lambda: (link.clone(), self._embed(unit)))
        if isinstance(unit, LossUnit):
            return _Link.apply(link, lambda: (self._loss(unit), lambda: None))
        return _Link.apply(link, lambda: (link.clone(), self._block(unit)))

    def _turns(self, *inputs: dict[int, Offloaded], for_good: bool) -> Iterator[tuple[int, list[Tensor]]]:
        """Each micro-batch's number with its `inputs`, while those of the next are on their way."""
        self._order.reverse()
        for turn, number in enumerate(self._order):
            tensors = [self._offload.take(offloaded[number], for_good) for offloaded in inputs]
            for following in self._order[turn + 1 : turn + 2]:
                for offloaded in inputs:
                    self._offload.prefetch(offloaded[following])
            yield number, tensors
            tensors.clear()

    def _stays_on_device(self, number: int) -> bool:
        return number in self._order[-MICRO_BATCHES_ON_DEVICE:]

    def _pass_on_output(self, number: int, output: Tensor) -> None:
        self._hidden[number] = self._offload.offload(output, stays_on_device=self._stays_on_device(number))

    def _pass_on_gradient(self, number: int, gradient: Tensor | None) -> None:
        assert gradient is not None
        stays = self._stays_on_device(number)
        self._gradients[number] = Offloaded(gradient) if stays else self._offload.offload(gradient)

    def _prefetch_after(self, number: int, passes: dict[int, "_BlockPass"] | None = None) -> None:
        """What the next backward needs: this block's for another micro-batch, or the block before's for the same."""
        if number == self._order[-1]:
            for earlier in self._blocks[-1:]:
                earlier[number].prefetch()
        elif passes is not None:
            passes[self._order[self._order.index(number) + 1]].prefetch()

    def _embed(self, unit: Unit) -> Backward:
        edges: dict[int, GradientEdge] = {}  # the lookup's graph holds only token ids, so it need not be redone
        for number, _ in self._turns(for_good=False):
            with torch.enable_grad():
                output = unit.compute(None, self._batches[number])
            if output.grad_fn is not None:
                edges[number] = get_gradient_edge(output)
            self._pass_on_output(number, output.detach())
            del output

        def backward() -> None:
            for number, gradient in self._turns(self._gradients, for_good=True):
                if number in edges:
                    torch.autograd.backward([edges.pop(number)], gradient)
            self._offload.drain()

        return backward

    def _block(self, unit: Unit) -> Backward:
        inputs, self._hidden = self._hidden, {}
        keep = self._keeps[unit.layer or 0] if self._keeps else "input"
        kind = _RerunPass if isinstance(getattr(unit, "block", None), Rerun) and keep == "input" else _BlockPass
        passes = {n: kind(unit, batch, keep, inputs[n], self._offload) for n, batch in enumerate(self._batches)}
        self._blocks.append(passes)
        # One micro-batch would gain too little for a whole dequantised block, and a whole graph would hold on to it.
        shares_weights = len(self._batches) > 1 and keep != "everything"
        sharing = partial(holding_dequantized, unit, inputs[0].dtype) if shares_weights else nullcontext
        with sharing():
            for number, tensors in self._turns(inputs, for_good=keep == "everything"):
                self._pass_on_output(number, passes[number].forward(tensors[0]))

        def backward() -> None:
            self._blocks.pop()
            with sharing():
                for number, tensors in self._turns(self._gradients, for_good=True):
                    passes[number].prefetch()
                    self._prefetch_after(number, passes)
                    self._pass_on_gradient(number, passes.pop(number).backward(tensors[0]))

        return backward

    def _loss(self, unit: Unit) -> Tensor:
        total = torch.zeros((), device=self._device)
        for number, tensors in self._turns(self._hidden, for_good=True):
            self._prefetch_after(number)
            hidden = tensors[0].detach().requires_grad_()
            with torch.enable_grad():
                loss = unit.compute(hidden, self._batches[number])
                loss.backward()
            total += loss
            self._pass_on_gradient(number, hidden.grad)
            del hidden, loss
        return total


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


class _BlockPass:
    """One micro-batch's graph through a block. Unless it keeps everything, it holds nothing on the device."""

    def __init__(self, unit: Unit, batch: MicroBatch, keep: Keep, input: Offloaded, offload: ActivationOffload) -> None:
        self._unit, self._batch, self._offload = unit, batch, offload
        self._input = None if keep == "everything" else input
        self._kept = KeptOutputs(_KEPT_OPERATORS[keep], offload) if keep in _KEPT_OPERATORS else None
        self.hidden: Tensor | None = None
        self.hidden_grad: Tensor | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        anchor = hidden.new_empty(0).requires_grad_()  # it also names the device whose dropout masks are drawn again
        with torch.enable_grad():
            if self._input is None:
                output = self._compute(anchor)
            else:
                contexts = self._kept.contexts if self._kept else noop_context_fn
                output = checkpoint(
                    self._compute, anchor, use_reentrant=False, determinism_check="none", context_fn=contexts
                )
        self.hidden, self._output_edge = None, get_gradient_edge(output)
        return output.detach()

    def prefetch(self) -> None:
        if self._input is not None:
            self._offload.prefetch(self._input)
        if self._kept is not None:
            self._kept.prefetch()

    def backward(self, output_grad: Tensor) -> Tensor:
        if self._input is not None:
            self.hidden = self._offload.take(self._input, for_good=True)
        torch.autograd.backward([self._output_edge], [output_grad])
        if self._kept is not None:
            self._kept.release()
        hidden_grad, self.hidden, self.hidden_grad = self.hidden_grad, None, None
        del self._output_edge  # the graph refers back to this object
        assert hidden_grad is not None
        return hidden_grad

    def _compute(self, anchor: Tensor) -> Tensor:
        return self._unit.compute(_BlockInput.apply(anchor, self), self._batch)


class _RerunPass(_BlockPass):
    """The same for a block that builds its graph only in backward."""

    _unit: Any

    def forward(self, hidden: Tensor) -> Tensor:
        self._random_state = self._unit.block.random_state(hidden.device)
        return self._unit.compute(hidden, self._batch)  # inside `_Link`, where autograd is off

    def backward(self, output_grad: Tensor) -> Tensor:
        assert self._input is not None
        hidden = self._offload.take(self._input, for_good=True)
        return self._unit.block.backward(hidden, self._unit.constants(self._batch), output_grad, self._random_state)


class _BlockInput(torch.autograd.Function):
    """Takes the place of a leaf, which the graph would keep alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, block: _BlockPass) -> Tensor:
        assert block.hidden is not None
        ctx.block = block
        return block.hidden.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.block.hidden_grad = gradient
        return None, None

"""The modules that `chain.py` describes. Each holds some of a model's modules, and computes its part of the bundle."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn

from torchtitan_ext.distributed.sequences import SequenceSplit
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.chain import HIDDEN, LOGITS, UnitSpec
from torchtitan_ext.nn.norm import normalize
from torchtitan_ext.nn.padded_logits import padded_logits
from torchtitan_ext.nn.rerun import Rerun

if TYPE_CHECKING:
    from torchtitan_ext.models.decoder import Decoder

Bundle = Mapping[str, Tensor]


@dataclass(frozen=True)
class Context:
    """What a unit may need beside the bundle, for one micro-batch. Tensors are (sequences, tokens), on the device.

    Under context parallel they have this rank's tokens, and only `host_positions` has whole sequences.
    """

    inputs: Tensor
    labels: Tensor
    positions: Tensor | None  # if examples are packed, or sequences split. They restart from 0 at each example
    host_positions: Tensor | None  # attention finds the packed examples here, without reading from the device
    rope: Tensor  # the angles, by position
    loss_scale: Tensor  # one over the number of terms in the step's loss
    figures: dict[tuple[str, str], Tensor] = field(default_factory=dict, kw_only=True)  # by the unit's name and theirs
    prepared: dict[str, Any] = field(default_factory=dict, kw_only=True)  # by one unit for later ones; no gradients
    split: SequenceSplit = field(default=SequenceSplit(), kw_only=True)

    @classmethod
    def for_inference(cls, tokens: Tensor, rope: Tensor, host_positions: Tensor | None) -> Context:
        """`rope` has the angles of these very tokens."""
        return cls(tokens, tokens, None, host_positions, rope, torch.ones((), device=tokens.device))


class Route(Protocol):
    """The order in which micro-batches pass through the units, and where their bundles wait."""

    def run(self, unit: Unit, hidden: Tensor | None) -> Tensor:
        """Take the micro-batches through `unit`. `hidden` is what the previous call returned; the last is the loss."""


class Unit(nn.Module):
    """What FSDP gathers at one time. A route runs inside `forward`, so it may compute many times on one gather."""

    layer: int | None = None
    can_rerun = False  # whether `block` is a `Rerun`, and calling it is all that the unit does

    def __init__(self, spec: UnitSpec | None = None) -> None:
        super().__init__()
        self.spec = spec or UnitSpec(type(self).__name__)
        self.layer = self.spec.layer

    def forward(self, hidden: Tensor | None, route: Route) -> Tensor:
        return route.run(self, hidden)

    def propagate(self, bundle: Bundle, context: Context) -> Bundle:
        """From the tensors that its spec reads to those that it writes. Recomputation may call it again."""
        raise NotImplementedError

    def compute(self, hidden: Any, batch: Context) -> Tensor:
        """`propagate`, for a unit that shares no tensors."""
        if self.spec.shares_tensors:
            raise UserError(
                f"The model's {self.spec.name} shares tensors with other units, which an extension's route does not "
                "carry. Have the route call `propagate`, or remove that extension."
            )
        (output,) = self.propagate({HIDDEN: hidden}, batch).values()
        return output

    def report(self, context: Context, name: str, value: Tensor) -> None:
        """Give one of its spec's figures. The metrics show the mean over the units and the micro-batches."""
        context.figures[self.spec.name, name] = value.detach()


Gathered = Callable[[Unit], AbstractContextManager[object]]  # inside it, the unit has its weights


class EmbeddingUnit(Unit):
    def __init__(self, model: Decoder) -> None:
        super().__init__(model.chain.units[0])
        self.embedding, self.args = model.embedding, model.args

    def propagate(self, bundle: Bundle, context: Context) -> Bundle:
        # Even if frozen: FSDP frees a block when its input's gradient arrives, and one graph then serves all blocks.
        return {HIDDEN: embed(context.inputs, self.embedding, self.args).requires_grad_()}


class BlockUnit(Unit):
    """Calls `block(x, rope, positions)`."""

    def __init__(self, model: Decoder, layer: int) -> None:
        super().__init__(model.chain.blocks[layer])
        self.block = model.blocks[layer]
        self.can_rerun = isinstance(self.block, Rerun) and type(self).propagate is BlockUnit.propagate

    def propagate(self, bundle: Bundle, context: Context) -> Bundle:
        return {HIDDEN: self.block(bundle[HIDDEN], *self.constants(context))}

    def constants(self, context: Context) -> tuple[Any, ...]:
        """What the block takes besides the hidden state."""
        return context.rope if context.positions is None else context.rope[context.positions], context.host_positions


class OutputUnit(Unit):
    """The final norm and the head. It treats each token alone, so the loss can give it a few at a time."""

    def __init__(self, model: Decoder) -> None:
        super().__init__(model.chain.units[-1])
        self.norm, self.head = model.final_norm, model.head

    def propagate(self, bundle: Bundle, context: Context) -> Bundle:
        return {LOGITS: self.logits(bundle[HIDDEN])}

    def logits(self, hidden: Tensor, may_pad: bool = False) -> Tensor:
        """With `may_pad`, `hidden` is (tokens, dim), and a row may end in further logits whose probability is zero."""
        return padded_logits(normalize(hidden, self.norm), self.head) if may_pad else self.head(self.norm(hidden))


def embed(tokens: Tensor, embedding: nn.Embedding, args: ModelArgs) -> Tensor:
    x = embedding(tokens)
    # The scale is rounded to x's dtype, as it was when such models were trained.
    return x * x.new_full((), args.dim**0.5) if args.scales_embeddings else x

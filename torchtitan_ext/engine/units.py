"""The model as a chain of units (embedding, blocks, loss), and the route that micro-batches take along it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_ext.models.decoder import Decoder, embed
from torchtitan_ext.nn.norm import normalize
from torchtitan_ext.nn.projection import project

CrossEntropy = Callable[[Tensor, Tensor, Tensor, dist.ProcessGroup | None], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class MicroBatch:
    """(sequences, tokens), on the device."""

    inputs: Tensor
    labels: Tensor
    positions: Tensor | None
    host_positions: Tensor | None  # attention finds the packed examples here, without reading from the device
    rope: Tensor
    loss_scale: Tensor  # one over the step's trained tokens


class Unit(nn.Module):
    """What FSDP gathers at one time. A route runs inside `forward`, so it may compute many times on one gather."""

    layer: int | None = None

    def forward(self, hidden: Tensor | None, route: Route) -> Tensor:
        return route.run(self, hidden)

    def compute(self, hidden: Any, batch: MicroBatch) -> Tensor:
        raise NotImplementedError


class Route(Protocol):
    def run(self, unit: Unit, hidden: Tensor | None) -> Tensor:
        """Take the micro-batches through `unit`. `hidden` is what the previous call returned; the last is the loss."""


class Direct:
    """The plain route: one micro-batch, whose activations autograd keeps."""

    def __init__(self, batches: Sequence[MicroBatch]) -> None:
        (self._batch,) = batches

    def run(self, unit: Unit, hidden: Tensor | None) -> Tensor:
        return unit.compute(hidden, self._batch)


class EmbeddingUnit(Unit):
    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.embedding, self.args = model.embedding, model.args

    def compute(self, hidden: None, batch: MicroBatch) -> Tensor:
        # Even if frozen: FSDP frees a block when its input's gradient arrives, and one graph then serves all blocks.
        return embed(batch.inputs, self.embedding, self.args).requires_grad_()


class BlockUnit(Unit):
    def __init__(self, model: Decoder, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.block = model.blocks[layer]

    def compute(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        rope = batch.rope if batch.positions is None else batch.rope[batch.positions]
        return self.block(hidden, rope, batch.host_positions)


class LossUnit(Unit):
    """Final norm, output layer and loss, on one chunk of tokens at a time.

    Each chunk's backward follows its forward at once, so logits are neither kept nor computed twice. The weights'
    gradients are thus made here, and the loss that is returned must be the root of backward, unscaled.
    """

    def __init__(
        self,
        model: Decoder,
        cross_entropy: CrossEntropy,
        chunk_tokens: int,
        tensor_group: dist.ProcessGroup | None,
        gather_logits: bool,
    ) -> None:
        super().__init__()
        self.norm, self.head = model.final_norm, model.head
        self.cross_entropy = cross_entropy
        self.tensor_ranks = 1 if tensor_group is None else tensor_group.size()
        self.local_chunk_tokens = max(1, chunk_tokens // self.tensor_ranks)
        self.vocabulary_group = None if gather_logits else tensor_group

    def compute(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        tokens = hidden.detach().flatten(0, 1)
        # (tensor ranks, local tokens): the output layer gathers each rank's chunk of its part of the sequences.
        labels = batch.labels.unflatten(1, (self.tensor_ranks, -1)).transpose(0, 1).flatten(1)
        loss = torch.zeros((), device=hidden.device)
        gradient = torch.empty_like(tokens) if torch.is_grad_enabled() else None
        for start in range(0, len(tokens), self.local_chunk_tokens):
            rows = slice(start, start + self.local_chunk_tokens)
            chunk = tokens[rows].requires_grad_()
            loss += self._run_chunk(chunk, labels[:, rows].flatten(), batch.loss_scale)
            if gradient is not None:
                gradient[rows] = chunk.grad  # type: ignore[assignment]
        return loss if gradient is None else _KnownGradient.apply(hidden, loss, gradient.view_as(hidden))

    def _run_chunk(self, chunk: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
        (logits,) = project(normalize(chunk, self.norm), self.head)
        loss, logits_gradient = self.cross_entropy(logits.detach(), labels, scale, self.vocabulary_group)
        if logits.requires_grad:
            logits.backward(logits_gradient)
        return loss


class _KnownGradient(torch.autograd.Function):
    """Joins a loss to the tensor that it was computed from, given the gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0], None, None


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

"""The model as a chain of units (embedding, blocks, loss), and the route that micro-batches take along it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_ext.models.decoder import Decoder, embed
from torchtitan_ext.nn.cross_entropy import label_log_probs
from torchtitan_ext.nn.norm import normalize
from torchtitan_ext.nn.padded_logits import padded_logits

CrossEntropy = Callable[[Tensor, Tensor, Tensor, dist.ProcessGroup | None], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class MicroBatch:
    """(sequences, tokens), on the device."""

    inputs: Tensor
    labels: Tensor
    positions: Tensor | None
    host_positions: Tensor | None  # attention finds the packed examples here, without reading from the device
    rope: Tensor
    loss_scale: Tensor  # one over the number of terms in the step's loss
    at_head: Callable[[LossUnit, Tensor, MicroBatch], Tensor] | None = None  # in place of the tokens' plain loss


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
        return self.block(hidden, *self.constants(batch))

    def constants(self, batch: MicroBatch) -> tuple[Tensor, Tensor | None]:
        """What the block takes besides the hidden state."""
        return batch.rope if batch.positions is None else batch.rope[batch.positions], batch.host_positions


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
        takes_padding: bool = False,
    ) -> None:
        """`takes_padding` says that `cross_entropy` is not misled by further logits whose probability is zero."""
        super().__init__()
        self.norm, self.head = model.final_norm, model.head
        self.cross_entropy = cross_entropy
        self.tensor_ranks = 1 if tensor_group is None else tensor_group.size()
        self.local_chunk_tokens = max(1, chunk_tokens // self.tensor_ranks)
        self.tensor_group = tensor_group
        self.vocabulary_group = None if gather_logits else tensor_group
        self.local_vocab_size = model.args.vocab_size // (1 if gather_logits else self.tensor_ranks)
        self.takes_padding = takes_padding

    def compute(self, hidden: Tensor, batch: MicroBatch) -> Tensor:
        return (
            batch.at_head(self, hidden, batch) if batch.at_head else self.loss(hidden, batch.labels, batch.loss_scale)
        )

    def loss(self, hidden: Tensor, labels: Tensor, scale: Tensor) -> Tensor:
        """`scale` times the sum over the tokens."""
        return self._backward_in_chunks(hidden, labels, scale)

    def with_gradient(self, loss: Tensor, hidden: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Any `loss`, given its derivative with respect to each token's own."""
        return self._backward_in_chunks(hidden, labels, weights.new_ones(()), weights, loss)

    @torch.no_grad()
    def log_probs(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Of the labels, and in their shape."""
        tokens, own_labels = hidden.flatten(0, 1), self._by_rank(labels)
        values = torch.empty(own_labels.shape, device=hidden.device)
        for rows in self._chunks(tokens):
            logits = self._logits(tokens[rows], may_be_padded=True)
            found = label_log_probs(logits, self._columns(own_labels[:, rows].flatten(), logits), self.vocabulary_group)
            values[:, rows] = found.view(self.tensor_ranks, -1)
            del logits
        return values.unflatten(1, (len(labels), -1)).transpose(0, 1).flatten(1)

    @torch.no_grad()
    def logits_at(self, hidden: Tensor, places: Tensor) -> Tensor:
        """(places, vocabulary) on the host. `places` count through the whole sequences, one after another."""
        tokens = _joined(hidden, self.tensor_group).flatten(0, 1)[places]
        # Under tensor parallel the output layer gathers these same rows from every rank.
        chunks = (self._logits(tokens[rows])[: len(places[rows])] for rows in self._chunks(tokens))
        return torch.cat([_joined(logits, self.vocabulary_group).cpu().float() for logits in chunks])

    def _backward_in_chunks(
        self, hidden: Tensor, labels: Tensor, scale: Tensor, weights: Tensor | None = None, loss: Tensor | None = None
    ) -> Tensor:
        tokens, labels = hidden.detach().flatten(0, 1), self._by_rank(labels)
        weights = None if weights is None else self._by_rank(weights)
        total = torch.zeros((), device=hidden.device)
        gradient = torch.empty_like(tokens) if torch.is_grad_enabled() else None
        for rows in self._chunks(tokens):
            chunk, own_weights = tokens[rows].requires_grad_(), None if weights is None else weights[:, rows].flatten()
            total += self._run_chunk(chunk, labels[:, rows].flatten(), scale, own_weights)
            if gradient is not None:
                gradient[rows] = chunk.grad  # type: ignore[assignment]
        loss = total if loss is None else loss
        return loss if gradient is None else _KnownGradient.apply(hidden, loss, gradient.view_as(hidden))

    def _run_chunk(self, chunk: Tensor, labels: Tensor, scale: Tensor, weights: Tensor | None) -> Tensor:
        logits = self._logits(chunk, self.takes_padding)
        columns = self._columns(labels, logits)
        loss, logits_gradient = self.cross_entropy(logits.detach(), columns, scale, self.vocabulary_group)
        if logits.requires_grad:
            logits.backward(logits_gradient if weights is None else logits_gradient.mul_(weights.unsqueeze(1)))
        return loss

    def _logits(self, chunk: Tensor, may_be_padded: bool = False) -> Tensor:
        logits = padded_logits(normalize(chunk, self.norm), self.head)
        is_fit = may_be_padded or logits.shape[1] == self.local_vocab_size
        return logits if is_fit else logits[:, : self.local_vocab_size]

    def _columns(self, labels: Tensor, logits: Tensor) -> Tensor:
        """Where the labels lie in the ranks' logits, side by side, if each rank's end in padding."""
        if self.vocabulary_group is None or not (padding := logits.shape[1] - self.local_vocab_size):
            return labels
        return labels + labels.clamp_min(0) // self.local_vocab_size * padding

    def _chunks(self, tokens: Tensor) -> Iterator[slice]:
        return (
            slice(start, start + self.local_chunk_tokens) for start in range(0, len(tokens), self.local_chunk_tokens)
        )

    def _by_rank(self, values: Tensor) -> Tensor:
        """(tensor ranks, local tokens): the output layer gathers each rank's chunk of its part of the sequences."""
        return values.unflatten(1, (self.tensor_ranks, -1)).transpose(0, 1).flatten(1)


def _joined(part: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """The ranks' parts, along the second dimension."""
    if group is None:
        return part
    parts = [torch.empty_like(part, memory_format=torch.contiguous_format) for _ in range(group.size())]
    dist.all_gather(parts, part.contiguous(), group)
    return torch.cat(parts, dim=1)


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

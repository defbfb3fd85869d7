"""Cross-entropy together with its gradient, over a vocabulary that may be split between ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from torchtitan_ext.kernels import loss as fused
from torchtitan_ext.kernels.twins import uses_twin


def cross_entropy_in_place(
    logits: Tensor, labels: Tensor, scale: Tensor, vocabulary_group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """As `cross_entropy_and_gradient`, but the gradient may take the place of the logits."""
    compute = fused.cross_entropy_in_place if uses_twin("loss", logits.device) else cross_entropy_and_gradient
    return compute(logits, labels, scale, vocabulary_group)


def cross_entropy_and_gradient(
    logits: Tensor, labels: Tensor, scale: Tensor, vocabulary_group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    """`scale` times the summed loss of (tokens, local vocabulary) logits, and its gradient with respect to them.

    Negative labels are not trained. One copy of the logits is made, and turned into the gradient in place.
    """
    if uses_twin("loss", logits.device):
        return fused.cross_entropy_in_place(logits.clone(), labels, scale, vocabulary_group)

    def over_vocabulary(partial: Tensor, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
        if vocabulary_group is not None:
            dist.all_reduce(partial, op, vocabulary_group)
        return partial

    width = logits.shape[1]
    labels = labels.unsqueeze(1)
    column = labels if vocabulary_group is None else labels - width * dist.get_rank(vocabulary_group)
    is_mine = (column >= 0) & (column < width)
    column = column.clamp(0, width - 1)
    weight = (labels >= 0) * scale

    work = logits.to(torch.float32, copy=True)
    work -= over_vocabulary(work.amax(1, keepdim=True), dist.ReduceOp.MAX)
    label_logit = over_vocabulary(work.gather(1, column) * is_mine)
    normalizer = over_vocabulary(work.exp_().sum(1, keepdim=True))
    loss = ((normalizer.log() - label_logit) * weight).sum()
    gradient = work.mul_(weight / normalizer).scatter_add_(1, column, -weight * is_mine)
    return loss, gradient.to(logits.dtype)

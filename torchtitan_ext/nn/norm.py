"""RMSNorm, and the residual stream that feeds it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from torchtitan_ext.kernels.norm import AddRMSNorm, RMSNorm
from torchtitan_ext.kernels.operators import apply
from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.nn.mixin import is_unaltered, mixed


class ZeroCenteredRMSNorm(nn.RMSNorm):
    """Multiplies by 1 + weight. That sum is made in fp32, since bf16 would round a small weight away."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return _reference(x, self)


class SequenceParallel(nn.Module):
    """Mixin for an RMSNorm. It states that the weight's gradient is a partial sum, rather than have it inferred."""

    weight: DTensor
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        return _reference(x, self)


_PLAIN_TYPES: tuple[Any, ...] = (nn.RMSNorm, ZeroCenteredRMSNorm)
_FUSED_TYPES: tuple[type, ...] = (*_PLAIN_TYPES, *(mixed(SequenceParallel, plain) for plain in _PLAIN_TYPES))


def _gain(norm: nn.RMSNorm | SequenceParallel) -> Tensor:
    weight = norm.weight.to_local(grad_placements=[Partial()]) if isinstance(norm, SequenceParallel) else norm.weight
    return 1 + weight.float() if isinstance(norm, ZeroCenteredRMSNorm) else weight


def _reference(x: Tensor, norm: nn.RMSNorm | SequenceParallel) -> Tensor:
    gain = _gain(norm)
    return F.rms_norm(x.to(gain.dtype), x.shape[-1:], gain, norm.eps).to(x.dtype)


def _can_fuse(x: Tensor, norm: nn.RMSNorm) -> bool:
    if not (uses_twin("norm", x.device) and is_unaltered(norm, _FUSED_TYPES)):
        return False
    return norm.weight is not None and norm.eps is not None


def normalize(x: Tensor, norm: nn.RMSNorm | None) -> Tensor:
    if norm is None:
        return x
    return apply(RMSNorm, _gain(norm), x, norm.eps) if _can_fuse(x, norm) else norm(x)


def add_and_normalize(x: Tensor, branch: Tensor | None, norm: nn.RMSNorm) -> tuple[Tensor, Tensor]:
    """The residual stream `x` with `branch` added, and the norm of that."""
    # A compiled graph cannot hand back its input, as the fused form does where there is no branch.
    if _can_fuse(x, norm) and not (branch is None and torch.compiler.is_compiling()):
        return apply(AddRMSNorm, _gain(norm), x, branch, norm.eps)
    total = x if branch is None else x + branch
    return total, normalize(total, norm)

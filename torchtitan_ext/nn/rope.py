"""Rotary position embedding, on adjacent pairs as in Meta's weights."""

import torch
from torch import Tensor

from torchtitan_ext.kernels.operators import apply
from torchtitan_ext.kernels.rope import Rotate
from torchtitan_ext.kernels.twins import uses_twin


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Rotate (batch, tokens, heads, head_dim) by those tokens' (..., head_dim / 2, 2) cosines and sines."""
    if uses_twin("rope", x.device) and not rope.requires_grad:
        return apply(Rotate, x, rope)
    pairs, turn = x.float().unflatten(-1, (-1, 2)), rope.unsqueeze(-3)
    if torch.compiler.is_compiling():  # inductor fuses real arithmetic, but has no complex kernels
        (a, b), (cos, sin) = pairs.unbind(-1), turn.unbind(-1)
        rotated = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(turn))
    return rotated.flatten(-2).type_as(x)

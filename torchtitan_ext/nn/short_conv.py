"""The short causal convolution before a linear attention: each channel mixes its last few tokens, and then SiLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchtitan_ext.kernels.operators import apply
from torchtitan_ext.kernels.short_conv import ShortConv
from torchtitan_ext.kernels.twins import uses_twin
from torchtitan_ext.machine.device import upload


def short_conv(x: Tensor, weight: Tensor, positions: Tensor | None = None) -> Tensor:
    """x is (batch, tokens, channels). `weight` is (channels, taps), and its last tap is for the token itself.

    `positions`, on the host, restart from 0 at each example.
    """
    if uses_twin("short_conv", x.device):
        return apply(ShortConv, x, weight, positions)
    is_start = None if positions is None else upload(positions == 0, x.device).unsqueeze(-1)
    *earlier_taps, own_tap = weight.float().unbind(1)
    total = x * own_tap
    for tap in reversed(earlier_taps):
        x = F.pad(x[:, :-1], (0, 0, 1, 0))
        if is_start is not None:
            x = torch.where(is_start, 0, x)  # a product with a mask would let another example's NaN through
        total = torch.addcmul(total, x, tap)
    return F.silu(total).to(x.dtype)

"""The angles of rotary position embedding."""

import math

import torch
from torch import Tensor

from torchtitan_ext.models.args import ModelArgs, RopeScaling


def rope_angles(args: ModelArgs, seq_len: int) -> Tensor:
    """(seq_len, head_dim / 2, 2): cosine and sine, in fp32. Not a buffer, so nothing can cast or overwrite it."""
    frequencies = 1.0 / args.rope_theta ** (torch.arange(0, args.head_dim, 2, dtype=torch.float32) / args.head_dim)
    if args.rope_scaling is not None:
        frequencies = _stretch(frequencies, args.rope_scaling)
    angles = torch.outer(torch.arange(seq_len, dtype=torch.float32), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def _stretch(frequencies: Tensor, scaling: RopeScaling) -> Tensor:
    """Slow the waves that turned few times in the original context, keep the fast ones, and blend between."""
    turns = frequencies * scaling.original_seq_len / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)

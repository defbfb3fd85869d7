"""The MLP's gate."""

import torch.nn.functional as F
from torch import Tensor

from torchtitan_ext.kernels.operators import apply
from torchtitan_ext.kernels.swiglu import SwiGLU
from torchtitan_ext.kernels.twins import uses_twin


def swiglu(gate: Tensor, up: Tensor, is_gelu: bool = False) -> Tensor:
    """silu(gate) x up. With `is_gelu` it is GeGLU, in GELU's tanh form."""
    if uses_twin("swiglu", gate.device):
        return apply(SwiGLU, gate, up, is_gelu)
    return (F.gelu(gate, approximate="tanh") if is_gelu else F.silu(gate)) * up

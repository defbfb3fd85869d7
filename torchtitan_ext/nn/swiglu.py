"""The MLP's gate."""

import torch.nn.functional as F
from torch import Tensor

from torchtitan_ext.kernels.swiglu import SwiGLU
from torchtitan_ext.kernels.twins import uses_twin


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return SwiGLU.apply(gate, up) if uses_twin("swiglu", gate.device) else F.silu(gate) * up

"""The activations of experts that the twins know. Imports no torch."""

import math
from typing import NamedTuple


class Gating(NamedTuple):
    """g x sigmoid(slope x g) x (u + shift), where g is the gate below `limit`, and u is the other half within it.

    The defaults are SwiGLU. With `is_gelu`, the first two factors are GELU's tanh form.
    """

    is_interleaved: bool = False  # or else all the gates come first
    is_gelu: bool = False
    slope: float = 1.0
    limit: float = math.inf
    shift: float = 0.0

"""Where packed examples begin, from the host's copy of their positions."""

import numpy as np
from torch import Tensor


def example_starts(x: Tensor, positions: Tensor | None) -> tuple[int, ...]:
    """Where each example begins among all the tokens of `x`, and then where the last one ends."""
    is_start = np.zeros(x.shape[:2], dtype=bool) if positions is None else positions.numpy() == 0
    is_start[:, 0] = True
    return *np.flatnonzero(is_start).tolist(), is_start.size

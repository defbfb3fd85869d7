"""The constants of one Adam step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from torchtitan_ext.config.sections.training import OptimizerOptions


class Coefficients(NamedTuple):
    """In fp32, with the bias corrections folded in: weight <- shrink x weight - rate x m / (sqrt(v) + eps)."""

    gradient_scale: np.float32
    l2: np.float32  # Adam's weight decay, which joins the gradient
    shrink: np.float32  # AdamW's, which does not
    new_in_m: np.float32
    beta2: np.float32
    new_in_v: np.float32
    rate: np.float32
    eps: np.float32


@dataclass(frozen=True)
class AdamStep:
    options: OptimizerOptions
    number: int  # from 1
    lr: float
    gradient_scale: float = 1.0

    @property
    def coefficients(self) -> Coefficients:
        options = self.options
        decoupled = options.name == "AdamW"
        m_correction = 1 - options.beta1**self.number
        v_correction = math.sqrt(1 - options.beta2**self.number)
        return Coefficients(
            gradient_scale=np.float32(self.gradient_scale),
            l2=np.float32(0 if decoupled else options.weight_decay),
            shrink=np.float32(1 - self.lr * options.weight_decay if decoupled else 1),
            new_in_m=np.float32(1 - options.beta1),
            beta2=np.float32(options.beta2),
            new_in_v=np.float32(1 - options.beta2),
            rate=np.float32(self.lr * v_correction / m_correction),
            eps=np.float32(options.eps * v_correction),
        )


# Leaves the weight and the moments as they are, whatever the gradient.
_NO_STEP = Coefficients(*map(np.float32, (0, 0, 1, 0, 1, 0, 0, 1)))


@dataclass(frozen=True)
class EarlyPass:
    """A pass that replaces the `guessed` step by the `true` one, and then takes the `following` one by a guess.

    Without a `true` step, the guess is taken back. The first two have the last gradient, and the third the new one.
    """

    guessed: AdamStep | None
    true: AdamStep | None
    following: AdamStep | None

    @cached_property
    def coefficients(self) -> tuple[Coefficients, Coefficients, Coefficients]:
        guessed, true, following = (
            s.coefficients if s else _NO_STEP for s in (self.guessed, self.true, self.following)
        )
        if self.true is None:  # the guess has decayed the weight too
            following = following._replace(shrink=following.shrink / guessed.shrink)
        return guessed, true, following

    @property
    def number(self) -> int:
        """Differs from that of the other passes near it, to seed their rounding."""
        return self.following.number if self.following else -(self.guessed.number if self.guessed else 0)

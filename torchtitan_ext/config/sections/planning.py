"""The planner's part in a run."""

from __future__ import annotations

from typing import Literal

from torchtitan_ext.config.options import Options, option


class Planning(Options):
    """Check before a run that it fits, or make it fit."""

    auto: bool = option("offload.auto", False, "At launch, apply the fastest settings that fit, as `fit` finds them.")
    check: Literal["refuse", "warn"] = option(
        "plan.check", "refuse", "What becomes of a job that plainly cannot fit this machine's memory."
    )
    compare: bool = option("plan.compare", True, "On a GPU, log the predicted peaks beside those of the first steps.")

"""How the layers above the trainer take part in a run."""

from contextlib import AbstractContextManager, nullcontext
from typing import Literal

from torchtitan_ext.metrics.report import StepReport

Phase = Literal["data", "forward and backward", "the update", "validation", "saving"]


class Callback:
    """Each method is called on every rank."""

    def around_loop(self) -> AbstractContextManager[object]:
        return nullcontext()

    def around_phase(self, phase: Phase) -> AbstractContextManager[object]:
        return nullcontext()

    def after_report(self, report: StepReport) -> None: ...

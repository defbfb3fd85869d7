"""What is measured at a logged step, and what follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """Loss, norm and rate are this step's. Tokens, times and the device's peaks cover the steps since the last one."""

    step: int
    loss: float
    max_loss: float  # the highest of the data-parallel ranks
    grad_norm: float
    lr: float
    tokens_seen: int  # since step 1, by the whole job
    tokens: int  # by the whole job
    seconds: float
    data_seconds: float = 0.0
    forward_backward_seconds: float = 0.0
    optimizer_seconds: float = 0.0
    host_wait_seconds: float = 0.0  # the device had nothing to do but wait for the host
    device_peak_bytes: int = 0  # allocated
    device_reserved_bytes: int = 0
    alloc_retries: int = 0
    ooms: int = 0
    host_peak_bytes: int = 0  # of all ranks on this machine
    val_loss: float | None = None
    # The objective's own, such as `accuracy`. Held-out ones begin with `val_`, and a mix's parts end in `/NAME`.
    figures: Mapping[str, float] = field(default_factory=dict)

    def flat(self) -> dict[str, float]:
        values = {name: value for name, value in vars(self).items() if name != "figures" and value is not None}
        return values | dict(self.figures)

    def figures_of(self, held_out: bool) -> dict[str, float]:
        return {name.removeprefix("val_"): x for name, x in self.figures.items() if name.startswith("val_") == held_out}


@dataclass(frozen=True, kw_only=True)
class Rates:
    """What follows from a report, given the model and the machine."""

    steps: int  # since the last report
    tokens_per_second: float  # the whole job
    tokens_per_second_per_device: float
    tflops: float  # per device
    mfu_percent: float | None  # None where the device's peak is unknown
    seconds_left: float


def percent(part: float, whole: float | None) -> float | None:
    return 100 * part / whole if whole else None

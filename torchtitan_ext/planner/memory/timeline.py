"""What a trace is asked, and what it answers. Imports no torch."""

from dataclasses import dataclass
from typing import Literal, get_args

from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.parallel.geometry import Geometry

Kind = Literal["weights", "gradients", "optimizer state", "activations", "temporaries", "token ids", "processes"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Usage = dict[Kind, int]  # bytes

Phase = Literal["load", "forward", "backward", "update", "validation", "save"]


@dataclass(frozen=True)
class Job:
    """One rank's work."""

    settings: str  # the flat config, as JSON
    model: ModelArgs
    geometry: Geometry  # whose stages may list only some of the blocks
    rank: int
    on_gpu: bool
    has_float8: bool
    failed_twins: frozenset[str] = frozenset()
    has_bf16: bool = True
    multiprocessors: int = 0


@dataclass(frozen=True)
class Moment:
    """A part of the run, such as one block's backward."""

    phase: Phase
    unit: int | str | None = None  # a block's number, or another unit's name
    visit: int = 0  # counts the micro-batches that pass one by one

    def __str__(self) -> str:
        unit = f"block {self.unit}" if isinstance(self.unit, int) else f"the {self.unit}"
        return self.phase if self.unit is None else f"{self.phase}, in {unit}"


@dataclass(frozen=True)
class Timeline:
    """One rank's memory. Each moment has what was live at its own peak; they are in the order of the run."""

    device: dict[Moment, Usage]
    host: dict[Moment, Usage]
    pinned: Usage  # the part of the host's, at its peak
    disk_bytes: int


def total(usage: Usage) -> int:
    return sum(usage.values())


def peak(moments: dict[Moment, Usage]) -> tuple[Moment, Usage]:
    return max(moments.items(), key=lambda item: total(item[1]))


def weighted_sum(*terms: tuple[float, Usage]) -> Usage:
    return {kind: round(sum(weight * usage.get(kind, 0) for weight, usage in terms)) for kind in KINDS}

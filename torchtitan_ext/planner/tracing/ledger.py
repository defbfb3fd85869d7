"""The record of every allocation in a trace."""

from collections import Counter
from dataclasses import dataclass

from torchtitan_ext.planner.memory.timeline import Kind, Moment, Phase, Timeline, Usage


@dataclass(eq=False)
class Allocation:
    on_device: bool
    is_pinned: bool
    born: Moment
    died: Moment | None = None
    size_bytes: int = 0
    is_from_backward: bool = False  # the loss has one within forward
    label: Kind | None = None  # given by whoever knows; it holds for the whole life

    @property
    def kind(self) -> Kind:
        if self.label is not None:
            return self.label
        if self.died is None:  # the host's buffers for offloaded activations, and scalars
            return "temporaries" if self.on_device else "activations"
        if self.is_from_backward:
            return "temporaries" if self.died == self.born else "gradients"
        return "activations" if self.born.phase == "forward" != self.died.phase else "temporaries"


class Ledger:
    def __init__(self) -> None:
        self.moment = Moment("load")
        self.disk_bytes = 0
        self._changes: dict[Moment, list[tuple[Allocation, int]]] = {self.moment: []}
        self._visits: Counter[tuple[Phase, int | str | None]] = Counter()
        self._live: set[Allocation] = set()

    def begin(self, phase: Phase, unit: int | str | None = None) -> None:
        self.moment = Moment(phase, unit, self._visits[phase, unit])
        self._visits[phase, unit] += 1
        self._changes[self.moment] = []

    def allocate(self, size_bytes: int, on_device: bool, is_pinned: bool) -> Allocation:
        allocation = Allocation(on_device, is_pinned, self.moment)
        self._live.add(allocation)
        self.resize(allocation, size_bytes)
        return allocation

    def resize(self, allocation: Allocation, size_bytes: int) -> None:
        self._changes[self.moment].append((allocation, size_bytes - allocation.size_bytes))
        allocation.size_bytes = size_bytes

    def free(self, allocation: Allocation) -> None:
        self.resize(allocation, 0)
        allocation.died = self.moment
        self._live.remove(allocation)

    def label_the_rest(self, kind: Kind) -> None:
        for allocation in list(self._live):
            allocation.label = allocation.label or kind

    def timeline(self) -> Timeline:
        changes = {moment: list(entries) for moment, entries in self._changes.items()}

        def peaks(where: str, value: bool) -> dict[Moment, Usage]:
            live: Usage = {}
            highest, size_bytes = {}, 0
            for moment, entries in changes.items():
                highest[moment], most = dict(live), size_bytes
                for allocation, change in entries:
                    if getattr(allocation, where) is value:
                        live[allocation.kind] = live.get(allocation.kind, 0) + change
                        size_bytes += change
                        if size_bytes > most:
                            highest[moment], most = dict(live), size_bytes
            return highest

        pinned = max(peaks("is_pinned", True).values(), key=lambda usage: sum(usage.values()))
        return Timeline(peaks("on_device", True), peaks("on_device", False), pinned, self.disk_bytes)

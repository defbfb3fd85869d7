"""Examples as rows, epoch by epoch: shuffled, then packed."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from torchtitan_ext.data.order import Position, Row, permutation
from torchtitan_ext.data.tuning.examples import Examples

_OPEN_ROWS = 64


def pack(order: Iterable[int], sizes: Sequence[int], capacity: int, open_rows: int) -> list[list[int]]:
    """Put each example in the fullest open row that has room. With one open row, they stay in order."""
    rows: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free places, row) of the open rows, fullest first
    for example in order:
        fitting = bisect_left(room, (sizes[example], 0))
        if fitting < len(room):
            free, row = room.pop(fitting)
        else:
            free, row = capacity, len(rows)
            rows.append([])
            if len(room) == open_rows:
                del room[0]
        rows[row].append(example)
        insort(room, (free - sizes[example], row))
    return rows


@dataclass
class ExampleOrder:
    """The order of the examples. No step spans two epochs, so an epoch's last step may be short of rows."""

    name: str
    examples: Examples
    seq_len: int
    shuffle: bool
    seed: int
    packed: bool
    template_name: str
    marker_token_ids: tuple[int, ...]

    @cached_property
    def rows_in_first_epoch(self) -> int:
        return len(self._rows(0))

    @property
    def fill(self) -> float:
        """The share of the first epoch's places that are not padding."""
        return sum(self.examples.sizes()) / (self.rows_in_first_epoch * self.seq_len)

    @property
    def description(self) -> str:
        tally, kind = self.examples.tally, "examples" if self.examples.runs_per_example == 1 else "pairs"
        if tally.split:
            kind += f" ({tally.split:,} rows give several, since the template changes their earlier turns)"
        return (
            f"{self.name}: {len(self.examples):,} {kind} with {tally.trained_tokens:,} trained tokens, "
            f"{'packed into' if self.packed else 'in'} {self.rows_in_first_epoch:,} sequences of {self.seq_len:,} "
            f"({self.fill:.0%} full), {'shuffled' if self.shuffle else 'in order'}; chat template: {self.template_name}"
        )

    def identity(self) -> dict[str, str | int | bool]:
        return {
            "the data's fingerprint": self.examples.fingerprint(),  # of the tokens, so it covers the template too
            "the number of examples": len(self.examples),
            "data.shuffle": self.shuffle,
            "data.packing": self.packed,
        }

    def steps(self, start: Position, rows_per_step: int) -> Iterator[tuple[list[Row], Position]]:
        first_row = start.get("row", 0)
        for epoch in count(start.get("epoch", 0)):
            rows = self._rows(epoch)
            for first in range(first_row, len(rows), rows_per_step):
                step = rows[first : first + rows_per_step]
                yield [self._row(row) for row in step], {"epoch": epoch, "row": first + len(step)}
            first_row = 0

    def leads_to(self, position: Position) -> bool:
        return False  # any change may move every example

    def one_pass(self) -> Iterator[Row]:
        return map(self._row, self._rows(0))

    def steps_for_epochs(self, epochs: float, rows_per_step: int) -> int:
        # Each epoch is packed anew, so they can differ by a step. Rounding keeps 1.1 - 1 from being more than 0.1.
        steps = (math.ceil(len(self._rows(epoch)) / rows_per_step) for epoch in range(math.ceil(epochs)))
        return max(1, math.ceil(round(sum(n * min(1, epochs - epoch) for epoch, n in enumerate(steps)), 6)))

    def _row(self, indices: list[int]) -> Row:
        return [run for index in indices for run in self.examples.runs(index)]

    def _rows(self, epoch: int) -> list[list[int]]:
        total = len(self.examples)
        order = permutation(total, self.seed, epoch) if self.shuffle else range(total)
        if not self.packed:
            return [[example] for example in order]
        rows = pack(order, self.examples.sizes(), self.seq_len, _OPEN_ROWS if self.shuffle else 1)
        # Early rows collect the short examples, so the rows are shuffled too.
        return [rows[index] for index in permutation(len(rows), self.seed, epoch, 1)] if self.shuffle else rows

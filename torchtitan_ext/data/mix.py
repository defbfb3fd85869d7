"""Several data sets as one order. Each keeps its own, and they take turns by their weights."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from torchtitan_ext.data.order import Order, Position, Row


@dataclass
class Mix:
    """Interleaves data sets. Each sequence comes from the one that is furthest behind its share.

    A position holds each part's own position and its count of sequences, under keys prefixed with the part's number.
    """

    parts: Mapping[str, Order]  # by name
    weights: Mapping[str, float]

    def __post_init__(self) -> None:
        self.shares = {name: weight / sum(self.weights.values()) for name, weight in self.weights.items() if weight}
        self._trained = [self.parts[name] for name in self.shares]
        self.packed = any(part.packed for part in self._trained)
        self.marker_token_ids = tuple(sorted({token for part in self._trained for token in part.marker_token_ids}))

    @property
    def description(self) -> str:
        lines = (f"\n  {self.shares.get(name, 0):.1%} {name}: {part.description}" for name, part in self.parts.items())
        return f"a mix, by share of the sequences:{''.join(lines)}"

    def identity(self) -> dict[str, str | int | bool]:
        """What a resumed run must match. Parts go by number, since a name may come from a file that has moved."""
        identity: dict[str, str | int | bool] = {
            "data.mix's shares": ", ".join(f"{s:.6g}" for s in self.shares.values())
        }
        for number, part in enumerate(self._trained, start=1):
            identity |= {f"{key} (in part {number} of the mix)": value for key, value in part.identity().items()}
        return identity

    def steps(self, start: Position, rows_per_step: int) -> Iterator[tuple[list[Row], Position]]:
        shares, numbers = list(self.shares.values()), range(len(self.shares))
        positions = [_own_position(start, number) for number in numbers]
        taken = [position.pop("taken", 0) for position in positions]
        streams = [part.steps(position, 1) for part, position in zip(self._trained, positions, strict=True)]
        while True:
            rows = []
            for _ in range(rows_per_step):
                behind = min(numbers, key=lambda number: (taken[number] + 0.5) / shares[number])
                (row,), positions[behind] = next(streams[behind])
                rows.append(row)
                taken[behind] += 1
            own = ((number, positions[number] | {"taken": taken[number]}) for number in numbers)
            yield rows, {f"{number}.{key}": value for number, position in own for key, value in position.items()}

    def leads_to(self, position: Position) -> bool:
        return False

    def one_pass(self) -> Iterator[Row]:
        return chain.from_iterable(part.one_pass() for part in self._trained)

    def steps_for_epochs(self, epochs: float, rows_per_step: int) -> int:
        """The length of an epoch is the sum of the parts' sequences."""
        return math.ceil(epochs * sum(part.steps_for_epochs(1, 1) for part in self._trained) / rows_per_step)


def _own_position(position: Position, number: int) -> Position:
    return {key.partition(".")[2]: value for key, value in position.items() if key.startswith(f"{number}.")}

"""What text and examples have in common: an endless, resumable order of sequences."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

T = TypeVar("T")

Position = dict[str, int]  # empty at the start


@dataclass(frozen=True)
class Run:
    """Tokens that attend to each other: a window of text, or one example."""

    tokens: np.ndarray
    trained: np.ndarray  # for each token, whether the model learns to predict it
    has_boundary_token: bool = False  # one token holds both the end of a prompt and the beginning of its response

    @property
    def id(self) -> int:
        """A hash of the tokens and of which are trained. It fits a positive int64."""
        content = np.where(self.trained, ~self.tokens, self.tokens).astype("<i4")
        return int.from_bytes(hashlib.blake2b(content.tobytes(), digest_size=8).digest(), "little") >> 1 or 1


Row = list[Run]  # one sequence of a batch; a run of n tokens takes n - 1 of its places


class Order(Protocol):
    packed: bool  # whether a row may hold several runs
    marker_token_ids: tuple[int, ...]

    @property
    def description(self) -> str: ...

    def identity(self) -> dict[str, str | int | bool]: ...

    def steps(self, start: Position, rows_per_step: int) -> Iterator[tuple[list[Row], Position]]:
        """Yield for ever each step's rows (fewer at the end of an epoch), and the position after them."""

    def leads_to(self, position: Position) -> bool:
        """Whether data that has changed since a checkpoint is still the same up to `position`."""

    def one_pass(self) -> Iterator[Row]:
        """All the data once."""

    def steps_for_epochs(self, epochs: float, rows_per_step: int) -> int: ...


def permutation(count: int, *seeds: int) -> list[int]:
    # numpy freezes the streams of its bit generators, but not what `Generator.permutation` makes of them.
    return np.argsort(np.random.PCG64(seeds).random_raw(count), kind="stable").tolist()


def in_groups(items: Iterable[T], size_of: Callable[[T], int], full_size: int) -> Iterator[list[T]]:
    """The items in order, as groups. A group ends with the item that brings it to `full_size`."""
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= full_size:
            yield group
            group, size = [], 0
    if group:
        yield group

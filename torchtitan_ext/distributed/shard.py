"""Which part of a tensor a rank holds."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor. It may be empty."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> Box:
        return cls((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offsets, self.sizes, strict=True))

    def narrow(self, dim: int, start: int, size: int) -> Box:
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim], sizes[dim] = offsets[dim] + start, size
        return Box(tuple(offsets), tuple(sizes))

    def chunk(self, dim: int, count: int, index: int) -> Box:
        """The `index`-th of `count` parts, cut as `torch.chunk` does: the last ones are short or empty."""
        step = math.ceil(self.sizes[dim] / count)
        start = min(index * step, self.sizes[dim])
        return self.narrow(dim, start, min(step, self.sizes[dim] - start))

    def flat_range(self, chunk: Box) -> slice:
        """Where a run of this box's rows lies in its flattened values."""
        start = (chunk.offsets[0] - self.offsets[0]) * math.prod(self.sizes[1:])
        return slice(start, start + chunk.numel)

    def row_chunks(self, max_numel: int = 1 << 22) -> Iterator[Box]:
        """Runs of whole rows that cover the box, for work whose memory must not grow with the tensor."""
        rows = max(1, max_numel // max(1, math.prod(self.sizes[1:])))
        for start in range(0, self.sizes[0], rows):
            yield self.narrow(0, start, min(rows, self.sizes[0] - start))


@dataclass(frozen=True)
class Shard:
    """This rank's part of one parameter."""

    name: str
    full_shape: tuple[int, ...]
    box: Box
    trainable: bool
    is_first_replica: bool  # of the ranks that hold this same box, true on exactly one

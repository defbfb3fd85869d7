"""The training state as loaders and checkpoints see it: plain fp32 values, however an engine stores them."""

import math
from collections.abc import Sequence
from typing import Literal, Protocol

from torch import Tensor

from torchtitan_ext.distributed.shard import Box, Shard

Field = Literal["weight", "exp_avg_sq", "exp_avg"]

# Write them in this order: compact state stores the first moment relative to the second.
FIELDS: tuple[Field, ...] = ("weight", "exp_avg_sq", "exp_avg")


class TrainingState(Protocol):
    """A frozen shard has only a weight. A `chunk` is a run of whole rows of `shard.box`, such as the box itself."""

    shards: Sequence[Shard]
    updates_done: int  # Adam's step count; lower than the run's step if some were skipped

    def read(self, shard: Shard, field: Field, chunk: Box) -> Tensor:
        """A new host tensor, fp32 if the shard is trained. Waits for any update that is still running."""

    def write(self, shard: Shard, field: Field, chunk: Box, values: Tensor) -> None:
        """Store host `values` of any float dtype."""


def chunk_numel(state: TrainingState) -> int:
    """How much to read or write at a time: a dozen copies of a chunk stay a small part of the largest tensor."""
    largest = max((math.prod(shard.full_shape) for shard in state.shards), default=0)
    return min(max(largest // 128, 1 << 17), 1 << 22)

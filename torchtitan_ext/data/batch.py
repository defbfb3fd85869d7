"""What the data hands to the model."""

from dataclasses import dataclass

from torch import Tensor

IGNORED_LABEL = -100


@dataclass(frozen=True)
class Batch:
    """One rank's sequences for one step, as int64 host tensors of shape (sequences, seq_len)."""

    inputs: Tensor
    labels: Tensor  # the next token, or IGNORED_LABEL
    positions: Tensor | None  # if examples are packed: restarts from 0 at each, and at the padding
    trained_tokens: int  # in the whole step, over all ranks
    source: str = ""  # for held-out data: the name of its data set in a mix

    # For objectives that score whole examples, such as the two sides of a preference pair.
    example_ids: Tensor | None = None  # for each token: a hash of its example, which is positive, or 0 for padding
    examples: int = 0  # in the whole step, over all ranks

"""Options that say what is trained on, and what is held out."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import TYPE_CHECKING, Literal

from torchtitan_ext.config.limits import MAX_SEQ_LEN, MAX_SEQUENCES
from torchtitan_ext.config.options import Finding, Notice, Options, Refusal, option
from torchtitan_ext.errors import UserError, quoted

if TYPE_CHECKING:
    from torchtitan_ext.config.config import Config

TEXT_DATASETS = ("builtin", "text", "c4", "c4_test", "c4_validation")
COLUMN_NAMES = ("text", "messages", "system", "instruction", "input", "output", "prompt", "completion")
_NEED_A_PATH = ("text", "sft")
_GIVE_A_PATH = "give a file, folder, glob or hub data set"


def check_dataset_name(name: str, outside: Collection[str]) -> None:
    if name in (known := [*TEXT_DATASETS, "sft", *outside]):
        return
    nearest = "".join(f'Did you mean "{match}"? ' for match in get_close_matches(name, known, n=1))
    raise UserError(
        f"There is no data set called {quoted(name)}. {nearest}training.dataset and validation.dataset take: "
        f'{", ".join(known)}. A path or a hub data set goes in dataset_path, with "text" or "sft" as the data set.'
    )


class DataOptions(Options):
    """The training data."""

    dataset: str = option(
        "training.dataset", "builtin", "`builtin`, `text`, `sft`, `c4`, `c4_test`, or one that an extension adds."
    )
    dataset_path: str | None = option("training.dataset_path", None, "File, folder, glob or hub data set.")
    shuffle: bool | None = option("data.shuffle", None, "Shuffle each epoch. If unset: on for `sft`, off for text.")
    packing: bool = option("data.packing", True, "Put several `sft` examples in a sequence, with no attention across.")
    columns: list[str] = option(
        "data.columns", [], 'Your names for the columns, such as `["prompt=question", "completion=answer"]`.'
    )
    chat_template: str | None = option(
        "data.chat_template", None, "`plain`, `chatml`, `llama3` or a Jinja file, in place of the model's own template."
    )
    long_examples: Literal["cut", "drop"] = option(
        "data.long_examples", "cut", "What becomes of an `sft` example that is longer than a sequence."
    )
    max_row_chars: int | None = option(
        "data.max_row_chars", None, "A longer row is refused. If unset: 1 million for `sft`, 50 million for text.", gt=0
    )
    hub_config: str | None = option("data.hub_config", None, "Configuration (subset) of a hub data set.")
    hub_split: str = option("data.hub_split", "train", "Split of a hub data set.")
    hub_revision: str | None = option(
        "data.hub_revision", None, "Branch, tag or commit of a hub data set. A resumed run keeps its commit."
    )
    parse_special_tokens: bool = option(
        "data.parse_special_tokens", False, "Read a special token that is typed in the data as that token."
    )
    reader_version: Literal[1, 2] | None = option(
        "data.reader_version",
        None,
        "`1` reads files and rows as the runs of checkpoint format 1 did. If unset: `2`, or that of the resumed run.",
    )

    @property
    def is_first_reader(self) -> bool:
        return self.reader_version == 1

    @property
    def column_map(self) -> dict[str, str]:
        """From our name for a column to the user's."""
        pairs = (entry.partition("=") for entry in self.columns)
        return {ours.strip().lower(): theirs.strip() for ours, _, theirs in pairs}

    def review(self, config: Config) -> Iterator[Finding]:
        if self.dataset in _NEED_A_PATH and not self.dataset_path:
            yield Refusal("training.dataset_path", f'is needed by training.dataset = "{self.dataset}": {_GIVE_A_PATH}')
        if self.dataset == "builtin" and self.dataset_path:
            yield Refusal(
                "training.dataset_path",
                'is not read by training.dataset = "builtin". Use --training.dataset text for documents, '
                "or --training.dataset sft for instructions and chats",
            )
        for ours, theirs in self.column_map.items():
            if ours not in COLUMN_NAMES or not theirs:
                names = ", ".join(COLUMN_NAMES)
                yield Refusal("data.columns", f'takes entries such as "prompt=question", which start with: {names}')
                break
        if self.dataset in TEXT_DATASETS and config.validation.dataset != "sft":
            for key in ("data.packing", "data.chat_template", "data.long_examples"):
                if key in config.given_keys and not (key == "data.packing" and self.packing):
                    yield Notice(key, "has no effect on text, which is always concatenated and cut into windows")


class ValidationOptions(Options):
    """Held-out loss."""

    enable: bool = option("validation.enable", False, "Measure the loss on held-out data.")
    dataset: str | None = option(
        "validation.dataset", None, "Kind of held-out data, such as `c4_validation`. If unset: as `training.dataset`."
    )
    dataset_path: str | None = option(
        "validation.dataset_path", None, "Where the held-out data is. If unset, it is split off the training data."
    )
    hub_split: str | None = option("validation.hub_split", None, "Split of a hub data set to use as held-out data.")
    split_ratio: float = option(
        "validation.split_ratio", 0.05, "Share of the training data to hold out, if no other is named.", gt=0, lt=1
    )
    freq: int = option("validation.freq", 10, "Steps between measurements.", gt=0)
    steps: int = option("validation.steps", -1, "Batches per rank in one measurement; -1 for all the data.", ge=-1)
    local_batch_size: int | None = option(
        "validation.local_batch_size",
        None,
        "Sequences per rank in one batch. If unset: as in training.",
        gt=0,
        le=MAX_SEQUENCES,
    )
    seq_len: int | None = option(
        "validation.seq_len", None, "Tokens per sequence. If unset: as in training.", gt=0, le=MAX_SEQ_LEN
    )

    def share_split_off(self, data: DataOptions) -> float:
        """How much of the training data is held out."""
        return self.split_ratio if self.enable and self.held_out(data) is None else 0.0

    def held_out(self, data: DataOptions) -> DataOptions | None:
        """How to read the held-out data, if it is data of its own."""
        dataset = self.dataset or data.dataset
        if dataset == "builtin" and self.dataset_path:
            dataset = "text"
        elif dataset == "c4" and not data.dataset_path:
            dataset = "c4_validation"
        same_kind = dataset == data.dataset
        if same_kind and not self.dataset_path and not self.hub_split:
            return None
        path = self.dataset_path or (data.dataset_path if same_kind else None)
        differences = {
            "dataset": dataset,
            "dataset_path": path,
            "hub_split": self.hub_split or "train",
            "hub_config": data.hub_config if path == data.dataset_path else None,
            "hub_revision": data.hub_revision if path == data.dataset_path else None,
            "columns": [] if dataset == "c4_validation" else data.columns,
        }
        return data.model_copy(update=differences)

    def review(self, config: Config) -> Iterator[Finding]:
        if self.steps == 0:
            yield Refusal("validation.steps", "must be positive, or -1 for all the held-out data")
        if not self.enable:
            for key in ("validation.dataset_path", "validation.split_ratio", "validation.hub_split"):
                if key in config.given_keys:
                    yield Notice(key, "has no effect without --validation.enable")
            return
        held_out = self.held_out(config.data)
        if held_out is None:
            return
        if "validation.split_ratio" in config.given_keys:
            yield Notice("validation.split_ratio", "has no effect, because the held-out data is named")
        if held_out.dataset in _NEED_A_PATH and not held_out.dataset_path:
            yield Refusal(
                "validation.dataset_path", f'is needed for held-out "{held_out.dataset}" data: {_GIVE_A_PATH}'
            )
        if config.data.dataset == "sft" and held_out.dataset in TEXT_DATASETS:
            yield Notice("validation.dataset", 'is plain text, but training is on chats. Set it to "sft" to use chats')

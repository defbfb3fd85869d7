"""How files become examples: today, and in the runs of earlier checkpoint formats.

A resumed run must go on with the same tokens in the same order, so it keeps the reader that it began with. Each
earlier reader is the one after it, with the steps that have changed since put back. No other module knows of them.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.chats.earlier_turns import as_context, ending_with, is_shortened, rendered_as_last
from torchtitan_ext.data.chats.format import ChatFormat, Rendered
from torchtitan_ext.data.rows.conversations import Conversation, choose_columns, unread_keys
from torchtitan_ext.data.rows.messages import Chat, Message
from torchtitan_ext.data.storage.files import format_suffix
from torchtitan_ext.data.storage.records import CsvReader, Record, RowRestorer, read_records
from torchtitan_ext.data.storage.selection import Purpose
from torchtitan_ext.data.storage.tables import restored_row
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer, load_tokenizer
from torchtitan_ext.data.tuning.examples import Examples
from torchtitan_ext.data.tuning.pairs import Pairs


class Reader:
    """The parts that read data in a new run."""

    version = 3
    inherits_tokenizer = True  # from the adapter or the checkpoint that a run starts from
    purpose, csv_reader, chat_format = Purpose, CsvReader, ChatFormat
    examples: type[Examples] = Examples
    pairs: type[Pairs] = Pairs
    restore: RowRestorer = staticmethod(restored_row)

    @classmethod
    def read_records(cls, path: Path, max_chars: int) -> Iterator[Record]:
        return read_records(path, max_chars, csv_reader=cls.csv_reader, restore=cls.restore)

    @classmethod
    def load_tokenizer(cls, location: Path | None) -> Tokenizer:
        return load_tokenizer(location)


def reader_for(options: DataOptions) -> type[Reader]:
    return {1: Format1Reader, 2: Format2Reader}.get(options.reader_version or Reader.version, Reader)


class Format2Conversation(Conversation):
    """Format 2 gives each call its own turn, and passes on tools and null keys as they are written."""

    _ARGUMENT_KEYS = ("arguments", "parameters")

    def _unpadded(self, record: Record) -> Record:
        return record

    def _joined(self, messages: list[Message], entries: Sequence[Mapping[str, Any]]) -> list[Message]:
        return messages

    def _in_usual_form(self, chat: Chat) -> Chat:
        return chat


class Format2ChatFormat(ChatFormat):
    """Format 2 finds what opens a response only if the template renders the request alike in a prompt."""

    def _opening(self, chat: Chat) -> str:
        before, prompt = self._exchange(chat)
        return before.removeprefix(prompt) if before.startswith(prompt) else ""


def format_2_examples(chat: Chat, whole: Rendered, format: ChatFormat) -> list[Rendered]:
    """The whole conversation first, and then as few of its beginnings as show every response at its fullest."""
    as_last, examples, rendered = rendered_as_last(chat, whole.by_message, format), [], whole
    while shortened := [turn for turn in as_last if is_shortened(turn, rendered, as_last[turn])]:
        examples += format.render_all([as_context(chat, shortened)])
        chat = ending_with(chat, shortened)
        (rendered,) = format.render_all([chat])
    return [*examples, rendered]


class Format2Examples(Examples):
    """Format 2 gives a response its own example only if a later turn shortens it, and takes each cell as it is."""

    conversation = Format2Conversation

    def _in_usual_layout(self, record: Record) -> Record:
        return record

    def _read(self, record: Record) -> tuple[Sequence[Chat], list[str], Iterable[str]]:
        conversation = self.conversation(record, choose_columns(record, self._options.column_map))
        return [conversation.chat], conversation.remarks, conversation.unread

    def _examples_of(self, chats: Sequence[Chat]) -> list[list[Rendered]]:
        wholes = zip(chats, self._format.render_all(chats), strict=True)
        return [format_2_examples(chat, whole, self._format) for chat, whole in wholes]


class Format2Pairs(Pairs):
    """Format 2 knows one layout, trains a pair with no prompt as two whole texts, and renders each side whole."""

    conversation = Format2Conversation

    def _in_usual_layout(self, record: Record) -> Record:
        return record

    def _are_whole_texts(self, record: Record, columns: Mapping[str, str]) -> bool:
        return True

    def _lacks_a_request(self, messages: Sequence[Message], has_prompt: bool) -> bool:
        return False

    def _examples_of(self, chats: Sequence[Chat]) -> list[list[Rendered]]:
        return [[whole] for whole in self._format.render_all(chats)]


class Format2Reader(Reader):
    version, inherits_tokenizer = 2, False
    chat_format, examples, pairs = Format2ChatFormat, Format2Examples, Format2Pairs

    @staticmethod
    def restore(row: Mapping[str, Any], types: Mapping[str, Any], is_decoded: bool = False) -> dict[str, Any]:
        return dict(row)  # with the table's padding

    @classmethod
    def load_tokenizer(cls, location: Path | None) -> Tokenizer:
        return replace(load_tokenizer(location), other_templates={})


class Format1Conversation(Format2Conversation):
    """Format 1 reads roles, texts and `weight`, and nothing else."""

    _TEXT_KEYS = ("text",)

    def _decode(self, text: str) -> Any:
        return json.loads(text)

    def _take_variables(self) -> dict[str, Any]:
        return {}

    def _take_history(self) -> list[Message]:
        return []

    def _refuse_other_kinds_of_data(self) -> None: ...

    def _is_trained(self, role: str, entry: dict[str, Any]) -> bool:
        return role == "assistant" and entry.pop("weight", None) not in (0, "0", "0.0")

    def _extras(self, entry: dict[str, Any], written: Mapping[str, Any], number: int) -> dict[str, Any]:
        self.remarks += unread_keys(entry, "a message")
        return {}


class Format1ChatFormat(Format2ChatFormat):
    """Format 1 does not train what a template puts between the generation prompt and a response."""

    def _opening(self, chat: Chat) -> str:
        return ""


class Format1Examples(Format2Examples):
    conversation = Format1Conversation

    def _examples_of(self, chats: Sequence[Chat]) -> list[list[Rendered]]:
        return [[whole] for whole in self._format.render_all(chats)]


class Format1CsvReader(CsvReader):
    """Format 1 reads a cell under an empty header cell, which a spreadsheet pads with, as one more column."""

    def _width(self, header: Sequence[str], named: int) -> int:
        return len(header)


class Format1Purpose(Purpose):
    """Format 1 reads a folder's held-out splits too, but no zstd or Arrow file."""

    def passed_over(self, folder: Path, files: Iterable[Path]) -> dict[Path, str]:
        later = [file for file in files if file.suffix.lower() == ".zst" or format_suffix(file) == ".arrow"]
        return dict.fromkeys(later, "of a format that data.reader_version 1 does not read")


class Format1Reader(Format2Reader):
    version = 1
    purpose, csv_reader, chat_format = Format1Purpose, Format1CsvReader, Format1ChatFormat
    examples = Format1Examples

    @classmethod
    def load_tokenizer(cls, location: Path | None) -> Tokenizer:
        return replace(load_tokenizer(location, adds_missing_tokens=False), other_templates={})

"""Instructions and chats, checked and tokenized once, before the model loads."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.account import Account
from torchtitan_ext.data.chat import ChatFormat, Rendered
from torchtitan_ext.data.conversations import Conversation, Message, choose_columns
from torchtitan_ext.data.order import Run
from torchtitan_ext.data.records import Record, too_long
from torchtitan_ext.errors import UserError

MAX_ROW_CHARS = 1_000_000
_ROWS_PER_CALL, _CHARS_PER_CALL = 256, 1 << 18  # the tokenizer holds over a hundred bytes for each character
_CHARS_PER_TURN = 50  # that a template adds, roughly
_NO_RESPONSE = "no response, or an empty one"
_NO_PROMPT = "no prompt"
_PROMPT_TOO_LONG = "the prompt alone fills the sequence"
_TOO_LONG = "longer than a sequence"
_TAIL_IS_CUT = "what follows the last response does not fit in the sequence, and is cut"


@dataclass
class Tally:
    """What became of the rows."""

    rows: int = 0
    cut: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    first_dropped: dict[str, str] = field(default_factory=dict)  # where, by reason
    unused_columns: set[str] = field(default_factory=set)
    uncut_lengths: array = field(default_factory=lambda: array("i"))  # in tokens, of each row that was tokenized
    trained_tokens: int = 0
    account: Account = field(default_factory=Account)

    def drop(self, where: str, reason: str) -> None:
        self.dropped[reason] += 1
        self.first_dropped.setdefault(reason, where)

    def losses(self) -> list[str]:
        """In words: the rows that were cut or dropped."""
        cut = [f"{self.cut:,} cut to the sequence length, losing the end of a response"] if self.cut else []
        return cut + [f"{n:,} dropped: {why} (first at {self.first_dropped[why]})" for why, n in self.dropped.items()]


@dataclass
class _Row:
    where: str
    messages: list[Message]
    chars: int
    remarks: list[str]


class Examples:
    """All the tokens in one array, four bytes each. A trained token is stored with its bits inverted."""

    def __init__(self, records: Iterable[Record], chat: ChatFormat, options: DataOptions, seq_len: int) -> None:
        self._tokens, self._offsets = array("i"), array("q", [0])
        self.tally = Tally()
        rows = (row for record in records if (row := self._read(record, options)))
        for group in _groups(rows):
            conversations = _render(group, chat)
            for row, rendered, run in zip(group, conversations, chat.encode(conversations), strict=True):
                row.remarks += [*rendered.remarks, *chat.remarks_on_tokens(run.tokens[: seq_len + 1], row.where)]
                self._add(row, run, seq_len + 1, may_cut=options.long_examples == "cut")

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Run:
        stored = np.array(self._tokens[self._offsets[index] : self._offsets[index + 1]])
        return Run(np.maximum(stored, ~stored), stored < 0)

    def sizes(self) -> list[int]:
        """The places that each takes in a sequence. Its last token is only a label."""
        return (np.diff(self._offsets) - 1).tolist()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._offsets)
        digest.update(self._tokens)
        return digest.hexdigest()[:16]

    def _read(self, record: Record, options: DataOptions) -> _Row | None:
        self.tally.rows += 1
        try:
            conversation = Conversation(record, choose_columns(record, options.column_map), options.is_first_reader)
        except RecursionError:
            raise record.error("this row is nested too deeply to be read. Remove it.") from None
        self.tally.unused_columns |= conversation.unread.keys()
        messages, max_chars = conversation.messages, options.max_row_chars or MAX_ROW_CHARS
        if (chars := sum(len(text) for message in messages for text in message.texts())) > max_chars:
            raise too_long(record.where, max_chars)
        if reason := _nothing_to_learn(messages):
            self.tally.drop(record.where, reason)
            return None
        return _Row(record.where, messages, chars, conversation.remarks)

    def _add(self, row: _Row, run: Run, max_tokens: int, *, may_cut: bool) -> None:
        self.tally.uncut_lengths.append(len(run.tokens))
        tokens, trained = run.tokens[:max_tokens], run.trained[:max_tokens]
        is_cut, trained_tokens = bool(run.trained[max_tokens:].any()), int(np.count_nonzero(trained[1:]))
        if not trained_tokens:
            self.tally.drop(row.where, _PROMPT_TOO_LONG)
        elif is_cut and not may_cut:
            self.tally.drop(row.where, _TOO_LONG)
        else:
            loses_tail = not row.messages[-1].trained and len(tokens) < len(run.tokens) and not is_cut
            self.tally.account.note(row.where, row.remarks + [_TAIL_IS_CUT] * loses_tail)
            self.tally.cut += is_cut
            self.tally.trained_tokens += trained_tokens
            self._tokens.frombytes(np.where(trained, ~tokens, tokens).tobytes())
            self._offsets.append(len(self._tokens))


def _groups(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    group, chars = [], 0
    for row in rows:
        group.append(row)
        chars += row.chars + _CHARS_PER_TURN * len(row.messages)
        if chars >= _CHARS_PER_CALL or len(group) == _ROWS_PER_CALL:
            yield group
            group, chars = [], 0
    yield group


def _render(rows: Sequence[_Row], chat: ChatFormat) -> list[Rendered]:
    try:
        return chat.render_all([row.messages for row in rows])
    except UserError as error:
        if len(rows) == 1:
            raise UserError(f"{rows[0].where}: {error}") from None
    return [rendered for row in rows for rendered in _render([row], chat)]  # to find the row that is at fault


def _nothing_to_learn(messages: Sequence[Message]) -> str | None:
    responses = [message.content.strip() for message in messages if message.trained]
    if not responses or not all(responses):
        return _NO_RESPONSE
    if not any(message.content.strip() for message in messages if message.role != "assistant"):
        return _NO_PROMPT
    return None

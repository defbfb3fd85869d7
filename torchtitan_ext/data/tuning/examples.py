"""Instructions and chats, checked and tokenized once, before the model loads."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.chats.earlier_turns import render_examples
from torchtitan_ext.data.chats.encoding import CHARS_PER_TURN
from torchtitan_ext.data.chats.format import ChatFormat, Rendered
from torchtitan_ext.data.chats.omissions import BAD_TOOL_NAME
from torchtitan_ext.data.order import Row, Run, in_groups
from torchtitan_ext.data.rows.account import Account
from torchtitan_ext.data.rows.cells import with_json_cells, with_message_lists
from torchtitan_ext.data.rows.conversations import Conversation, choose_columns, without_blank_synonyms
from torchtitan_ext.data.rows.messages import Chat
from torchtitan_ext.data.storage.records import Record, too_long
from torchtitan_ext.errors import UserError

MAX_ROW_CHARS = 1_000_000
_ROWS_PER_CALL, _CHARS_PER_CALL = 256, 1 << 18  # the tokenizer holds over a hundred bytes for each character
_EXCHANGE: list[tuple[str, object]] = [("user", {}), ("assistant", {})]
_NO_RESPONSE = "no response, or an empty one"
NO_PROMPT = "no prompt"
_PROMPT_TOO_LONG = "the prompt alone fills the sequence"
TOO_LONG = "longer than a sequence"
_NOTHING_SHOWN = "the chat template shows none of its responses"
_ONLY_BAD_CALLS = "no response but a call of a tool whose name has a character that must be escaped"
_TAIL_IS_CUT = "what follows the last response does not fit in the sequence, and is cut"
_BOUNDARY_TOKEN = (
    "one token spans the end of a prompt and the start of its response, so inference gives that prompt other tokens. "
    "Strip the response, or end the generation prompt with a line break"
)


@dataclass
class Tally:
    """Counts of the rows that were read, cut, dropped and split."""

    rows: int = 0
    cut: int = 0
    dropped: Counter[str] = field(default_factory=Counter)  # by reason
    first_dropped: dict[str, str] = field(default_factory=dict)  # where, by reason
    unused_columns: set[str] = field(default_factory=set)
    uncut_lengths: array = field(default_factory=lambda: array("i"))  # in tokens, of each row that was tokenized
    trained_tokens: int = 0
    account: Account = field(default_factory=Account)
    split: int = 0  # rows that give several examples, because the template changes earlier turns

    def drop(self, where: str, reason: str) -> None:
        self.dropped[reason] += 1
        self.first_dropped.setdefault(reason, where)

    def losses(self) -> list[str]:
        """Descriptions of the rows that were cut or dropped, for the log."""
        cut = [f"{self.cut:,} cut to the sequence length, losing the end of a response"] if self.cut else []
        return cut + [f"{n:,} dropped: {why} (first at {self.first_dropped[why]})" for why, n in self.dropped.items()]


@dataclass
class ReadRow:
    where: str
    chats: Sequence[Chat]
    chars: int
    remarks: list[str]


class Examples:
    """All the tokens in one array, four bytes each. A trained token is stored with its bits inverted."""

    runs_per_example = 1
    conversation = Conversation

    def __init__(self, records: Iterable[Record], chat: ChatFormat, options: DataOptions, seq_len: int) -> None:
        self._tokens, self._offsets = array("i"), array("q", [0])
        self._format, self._options, self._seq_len = chat, options, seq_len
        self.tally = Tally()
        for group in in_groups(filter(None, map(self._read_and_count, records)), _size_of, _CHARS_PER_CALL):
            by_row = self._render(group)
            runs = iter(chat.encode([rendered for own in by_row for rendered in own]))
            for row, own in zip(group, by_row, strict=True):
                own_runs = list(islice(runs, len(own)))
                for rendered, run in zip(own, own_runs, strict=True):
                    row.remarks += [*rendered.remarks, *chat.remarks_on_tokens(run.tokens[: seq_len + 1], row.where)]
                row.remarks += [_BOUNDARY_TOKEN] * any(run.has_boundary_token for run in own_runs)
                self._add(row, own_runs)

    def __len__(self) -> int:
        return (len(self._offsets) - 1) // self.runs_per_example

    def __getitem__(self, index: int) -> Run:
        stored = np.array(self._tokens[self._offsets[index] : self._offsets[index + 1]])
        return Run(np.maximum(stored, ~stored), stored < 0)

    def runs(self, example: int) -> Row:
        return [self[example * self.runs_per_example + side] for side in range(self.runs_per_example)]

    def sizes(self) -> list[int]:
        """The positions that each example takes in a sequence. Its last token is only a label, and takes none."""
        return (np.diff(self._offsets) - 1).reshape(-1, self.runs_per_example).sum(1).tolist()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self._offsets)
        digest.update(self._tokens)
        return digest.hexdigest()[:16]

    def _read_and_count(self, record: Record) -> ReadRow | None:
        self.tally.rows += 1
        try:
            chats, remarks, unread = self._read(self._in_usual_layout(record))
        except RecursionError:
            raise record.error("this row is nested too deeply to be read. Remove it.") from None
        self.tally.unused_columns.update(unread)
        max_chars = self._options.max_row_chars or MAX_ROW_CHARS
        if (chars := sum(len(text) for chat in chats for text in chat.texts())) > max_chars:
            raise too_long(record.where, max_chars)
        if self._options.train_on == "last_turn":
            chats = [chat.trained_from(chat.last_turn) for chat in chats]
        if reason := next(filter(None, map(self._reason_to_drop, chats)), None):
            self.tally.drop(record.where, reason)
            return None
        return ReadRow(record.where, chats, chars, remarks)

    def _in_usual_layout(self, record: Record) -> Record:
        column_map = self._options.column_map
        return with_json_cells(without_blank_synonyms(record, column_map), column_map)

    def _read(self, record: Record) -> tuple[Sequence[Chat], list[str], Iterable[str]]:
        """The row's chats, the remarks on it, and the columns that are not read."""
        columns = choose_columns(record, self._options.column_map)
        record, remarks = with_message_lists(record, columns)
        conversation = self.conversation(record, columns)
        return [conversation.chat], conversation.remarks + remarks, conversation.unread

    def _reason_to_drop(self, chat: Chat) -> str | None:
        responses = [message.content.strip() or message.calls for message in chat.messages if message.trained]
        if not responses or not all(responses):
            return _NO_RESPONSE
        if not any(message.content.strip() for message in chat.messages if message.role != "assistant"):
            return NO_PROMPT
        return None

    def _render(self, rows: Sequence[ReadRow]) -> list[list[Rendered]]:
        try:
            return self._render_batch(rows)
        except UserError as error:
            if len(rows) == 1:
                raise UserError(f"{rows[0].where}: {error}") from None
        return [own for row in rows for own in self._render([row])]  # to find the row that is at fault

    def _render_batch(self, rows: Sequence[ReadRow]) -> list[list[Rendered]]:
        return self._rendered([row.chats[0] for row in rows])

    def _rendered(self, chats: Sequence[Chat]) -> list[list[Rendered]]:
        if self._options.apply_chat_template:
            return self._examples_of(chats)
        if any(chat.variables or [(m.role, m.extras) for m in chat.messages] != _EXCHANGE for chat in chats):
            raise UserError(
                "this row has more than a prompt and a response as text, which only a chat template can show. "
                "Remove data.apply_chat_template = false, or write all of it into the prompt."
            )
        return [[self._format.as_written(*(message.content for message in chat.messages))] for chat in chats]

    def _examples_of(self, chats: Sequence[Chat]) -> list[list[Rendered]]:
        return render_examples(chats, self._format, self._seq_len + 1)

    def _add(self, row: ReadRow, runs: Sequence[Run]) -> None:
        max_tokens, may_cut = self._seq_len + 1, self._options.long_examples == "cut"
        self.tally.uncut_lengths.append(len(runs[0].tokens))
        useful = [run for run in runs if run.trained[1:max_tokens].any()]
        kept = [run for run in useful if may_cut or not run.trained[max_tokens:].any()]
        if not kept:
            has_response = any(run.trained.any() for run in runs)
            why_none = _ONLY_BAD_CALLS if BAD_TOOL_NAME in row.remarks else _NOTHING_SHOWN
            self.tally.drop(row.where, TOO_LONG if useful else _PROMPT_TOO_LONG if has_response else why_none)
            self.tally.account.note(row.where, [] if has_response else row.remarks)
            return
        is_cut = any(run.trained[max_tokens:].any() for run in runs)
        has_tail = not row.chats[0].messages[-1].trained and not is_cut
        loses_tail = has_tail and (len(runs[0].tokens) > max_tokens or kept[0] is not runs[0])
        self.tally.account.note(row.where, row.remarks + [_TAIL_IS_CUT] * loses_tail)
        self.tally.cut += is_cut
        self.tally.split += len(kept) > 1
        for run in kept:
            self._store(Run(run.tokens[:max_tokens], run.trained[:max_tokens]))

    def _store(self, run: Run) -> None:
        self.tally.trained_tokens += int(np.count_nonzero(run.trained[1:]))
        self._tokens.frombytes(np.where(run.trained, ~run.tokens, run.tokens).tobytes())
        self._offsets.append(len(self._tokens))


def _size_of(row: ReadRow) -> int:
    chars = row.chars + CHARS_PER_TURN * sum(len(chat.messages) for chat in row.chats)
    return max(chars, _CHARS_PER_CALL // _ROWS_PER_CALL)

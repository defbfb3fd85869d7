"""Preferences: a prompt with a chosen and a rejected response. Both sides of a pair go in one sequence."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchtitan_ext.data.chats.format import Rendered
from torchtitan_ext.data.chats.templates import TURN_MARKERS
from torchtitan_ext.data.order import Run
from torchtitan_ext.data.rows.cells import as_messages
from torchtitan_ext.data.rows.conversations import Conversation, find_columns
from torchtitan_ext.data.rows.messages import Chat, Message
from torchtitan_ext.data.rows.pair_layouts import in_usual_layout
from torchtitan_ext.data.storage.json_values import is_empty
from torchtitan_ext.data.storage.records import Record
from torchtitan_ext.data.tuning.examples import NO_PROMPT, TOO_LONG, Examples, ReadRow
from torchtitan_ext.errors import UserError, quoted

SIDES = ("chosen", "rejected")
_RAW = "raw text"  # the role of a side that is one string with its prompt in it
_UNPROMPTED = Chat([Message("assistant", NO_PROMPT, trained=True)])  # stands for a pair that is counted as dropped
_NOT_CUT = (
    "the chat template changes a side's earlier turns as it goes on, so some of its responses are trained after "
    "another prompt than inference gives. Keep one response in each side"
)


class Pairs(Examples):
    runs_per_example = len(SIDES)

    def _read(self, record: Record) -> tuple[Sequence[Chat], list[str], Iterable[str]]:
        columns, _ = find_columns(record, self._options.column_map)
        if not columns.keys() >= set(SIDES):
            raise record.error(
                f'expected the columns "chosen" and "rejected", but found {record.column_names()}. Name yours with '
                'data.columns, such as ["prompt=question", "chosen=better", "rejected=worse"].'
            )
        if "messages" in columns and "prompt" not in columns:
            columns["prompt"] = columns["messages"]
        structured = (columns[part] for part in ("prompt", *SIDES) if part in columns)
        fields = record.fields | {column: as_messages(record.fields[column]) for column in structured}
        has_prompt = not is_empty(fields.get(columns.get("prompt", "")))
        if not has_prompt and not any(isinstance(fields[columns[side]], list) for side in SIDES):
            if not self._are_whole_texts(record, columns):
                return [_UNPROMPTED], [], []
            unread = fields.keys() - {columns[side] for side in SIDES}
            texts = (record.text(fields[columns[side]], columns[side]) for side in SIDES)
            chats = [Chat([Message(_RAW, text, trained=True)]) for text in texts]
            return chats, record.remarks_on(unread), unread

        sides = []
        for side, other in (SIDES, SIDES[::-1]):
            own = replace(record, fields={name: value for name, value in fields.items() if name != columns[other]})
            sides.append(_side(self.conversation, own, columns, side, has_prompt))
        chosen, rejected = (side.messages for side in sides)
        if self._lacks_a_request(chosen, has_prompt):
            return [_UNPROMPTED], [], []
        shared = next((n for n, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1]), None)
        if shared is not None and {chosen[shared].role, rejected[shared].role} != {"assistant"}:
            raise record.error('"chosen" and "rejected" differ before their responses. Give both the same prompt.')
        first = min(len(chosen), len(rejected)) - 1 if shared is None else shared
        chats = [side.chat.trained_from(first) for side in sides]
        return chats, [remark for side in sides for remark in side.remarks], sides[0].unread

    def _in_usual_layout(self, record: Record) -> Record:
        return in_usual_layout(record, self._options.column_map)

    def _are_whole_texts(self, record: Record, columns: Mapping[str, str]) -> bool:
        """Whether the two texts of a row with no prompt seem to begin with it."""
        chosen, rejected = (record.text(record.fields[columns[side]], columns[side]) for side in SIDES)
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        if TURN_MARKERS.search(shared):
            return True
        if "prompt" in columns:  # it is blank
            return False
        if not self._options.apply_chat_template:
            return bool(shared)
        for name, value in record.fields.items():
            if _may_be_a_prompt(value) and str(value).strip() not in chosen + rejected:
                raise record.error(
                    f"this pair has no prompt, but it has text in {quoted(name)}. Name the prompt's column with "
                    'data.columns = ["prompt=NAME"]. If both sides begin with it, add --data.apply_chat_template false.'
                )
        return chosen.split()[:1] == rejected.split()[:1] or len(shared) >= 8  # some scripts have no spaces

    def _lacks_a_request(self, messages: Sequence[Message], has_prompt: bool) -> bool:
        """Whether the user asks nothing. A system message counts only if the row gives it as the whole prompt."""
        requests = [message.content.strip() for message in messages if message.role == "user"]
        return not any(requests) and (bool(requests) or not has_prompt)

    def _reason_to_drop(self, chat: Chat) -> str | None:
        if _is_raw(chat):
            chat = Chat([Message("user", _RAW), *chat.messages])
        return super()._reason_to_drop(chat)

    def _render_batch(self, rows: Sequence[ReadRow]) -> list[list[Rendered]]:
        chats = [chat for row in rows for chat in row.chats if not _is_raw(chat)]
        rendered = map(self._as_one, chats, self._rendered(chats))
        as_document = self._format.as_document
        return [
            [as_document(c.messages[0].content) if _is_raw(c) else next(rendered) for c in row.chats] for row in rows
        ]

    def _as_one(self, chat: Chat, examples: Sequence[Rendered]) -> Rendered:
        """One side of a pair as a single example. It is scored as one sequence, so it cannot be split into several."""
        if len(useful := [each for each in examples if each.trained_spans] or examples[:1]) == 1:
            return useful[0]
        own = self._format.for_chat(chat)
        (whole,) = own.render_all([own.adapted(chat)])
        return replace(whole, remarks=[*whole.remarks, _NOT_CUT])

    def _add(self, row: ReadRow, runs: Sequence[Run]) -> None:
        lengths, room = [len(run.tokens) for run in runs], self._seq_len + len(runs)
        self.tally.uncut_lengths.append(sum(lengths))
        if sum(lengths) > room and self._options.long_examples == "drop":
            self.tally.drop(row.where, TOO_LONG)
            return
        longest = max(room // 2, room - min(lengths))  # the longer side is cut first
        chosen, rejected = (run.tokens[:longest] for run in runs)
        common = min(len(chosen), len(rejected))
        differences = np.flatnonzero(chosen[:common] != rejected[:common])
        if not len(differences) and len(chosen) == len(rejected):
            raise UserError(f"{row.where}: {self._same_sides_message(lengths, room)}")
        self.tally.account.note(row.where, row.remarks)
        self.tally.cut += any(run.trained[longest:].any() for run in runs)
        # A raw text's prompt is what both sides begin with.
        first = (differences[0] if len(differences) else common) if _is_raw(row.chats[0]) else 0
        for run in runs:
            self._store(Run(run.tokens[:longest], (run.trained & (np.arange(len(run.tokens)) >= first))[:longest]))

    def _same_sides_message(self, lengths: Sequence[int], room: int) -> str:
        if sum(lengths) <= room:
            return '"chosen" and "rejected" give the same tokens, so there is nothing to prefer. Remove this row.'
        return (
            f'"chosen" and "rejected" are the same once they are cut to share a sequence of {self._seq_len:,} tokens. '
            f"Raise training.seq_len (together they have {sum(lengths):,}), or use --data.long_examples drop."
        )


def _side(
    read: type[Conversation], record: Record, columns: Mapping[str, str], side: str, has_prompt: bool
) -> Conversation:
    shared = {part: columns[part] for part in ("system", "tools", "input") if part in columns}
    if has_prompt and not _has_its_own_prompt(record.fields[columns[side]]):
        return read(record, shared | {"prompt": columns["prompt"], "completion": columns[side]})
    whole = read(record, shared | {"messages": columns[side]})
    # Data sets often repeat the prompt, or the chosen side, in a column of its own.
    said = [message.content for message in whole.messages]
    repeats = record.remarks_on(name for name in whole.unread if record.fields[name] in said)
    whole.remarks = [remark for remark in whole.remarks if remark not in repeats]
    return whole


def _may_be_a_prompt(value: Any) -> bool:
    """Whether a cell holds messages or prose, and not an id or a label."""
    if not isinstance(value, str):
        return isinstance(value, list) and any(isinstance(item, Mapping) for item in value)
    return len(value.split()) > 1 or value.rstrip().endswith("?") or not value.isascii()


def _has_its_own_prompt(side: Any) -> bool:
    first = side[0] if isinstance(side, list) and side and isinstance(side[0], Mapping) else {}
    return str(first.get("role") or first.get("from")).lower() in ("system", "user", "human")


def _is_raw(chat: Chat) -> bool:
    return [message.role for message in chat.messages] == [_RAW]

"""Lists and objects that a table holds as text: as JSON, or as Python prints them, which pandas does in a CSV file."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchtitan_ext.data.rows.conversations import find_columns, role_of
from torchtitan_ext.data.storage.json_values import decoded
from torchtitan_ext.data.storage.records import Record, lower_keys
from torchtitan_ext.errors import quoted

_STRUCTURED_PARTS = ("messages", "tools", "history", "chat_template_kwargs")
_SPEAKERS = "system|user|human|assistant|gpt|function_call|tool_call"
_PRINTED_MESSAGES = re.compile(rf"\[?\{{(?='\w+': ).*?'(?:role|from)': '(?:{_SPEAKERS})'", re.DOTALL)
_MESSAGES_AS_TEXT = (
    "the column {} holds messages as text, and is trained as that text. To have them read as messages, give both the "
    "prompt and the completion as lists of messages"
)


def with_json_cells(record: Record, column_map: Mapping[str, str], may_be_messages: Collection[str] = ()) -> Record:
    """The row with JSON in the place of each structure that Python has printed, in the columns that expect one."""
    columns, _ = find_columns(record, column_map)
    fields = {name: _messages_as_json(record, name) for name in may_be_messages if name in record.fields}
    for name in (columns.get(part, part) for part in _STRUCTURED_PARTS):
        if isinstance(text := record.fields.get(name), str) and text.startswith(("[", "{")):
            fields[name] = _printed_as_json(text) or _messages_as_json(record, name)
    return replace(record, fields=record.fields | fields)


def _messages_as_json(record: Record, name: str) -> Any:
    """A cell as JSON text if it has printed messages, and otherwise as it is."""
    if not (isinstance(text := record.fields[name], str) and _PRINTED_MESSAGES.match(text)):
        return text
    if as_json := _printed_as_json(text):
        return as_json
    raise record.error(
        f"{quoted(name)} holds messages as NumPy prints them, which cannot be read back. Save the rows as JSON Lines "
        "or Parquet."
    )


def _printed_as_json(text: str) -> str | None:
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        # NumPy prints no commas, and Python would join two strings that have none between them.
        if repr(value := ast.literal_eval(text)) == text:
            return json.dumps(value, ensure_ascii=False)
    return None


def as_messages(value: Any) -> Any:
    """The value as a list if it is one message or several, perhaps as JSON text, and otherwise as it is."""
    messages = found if isinstance(found := decoded(value), list) else [found]
    if not (messages and all(isinstance(each, Mapping) and each.keys() & {"role", "from"} for each in messages)):
        return value
    return messages if not isinstance(value, str) or any(map(_is_message, messages)) else value


def _is_message(entry: Mapping[str, Any]) -> bool:
    """Whether the object has a known role and content. An answer such as {"from": "Oslo"} is no message."""
    return role_of(entry) is not None and bool(lower_keys(entry).keys() & {"content", "value", "tool_calls"})


def with_message_lists(record: Record, columns: Mapping[str, str]) -> tuple[Record, list[str]]:
    """Decodes a prompt and its completion if both are messages. One alone may be meant as text, so it gets a remark."""
    names = [columns[part] for part in ("prompt", "completion") if part in columns]
    texts = [name for name in names if isinstance(text := record.fields[name], str) and text.startswith("[")]
    lists = {name: found for name in texts if isinstance(found := as_messages(_messages_as_json(record, name)), list)}
    if all(isinstance(lists.get(name, record.fields[name]), list) for name in names):
        return replace(record, fields=record.fields | lists), []
    return record, [_MESSAGES_AS_TEXT.format(quoted(name)) for name in lists]

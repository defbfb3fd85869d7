"""The layouts in which other trainers keep preferences, as a prompt with a chosen and a rejected side."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchtitan_ext.data.rows.cells import as_messages, with_json_cells
from torchtitan_ext.data.rows.conversations import find_columns, role_of, without_blank_synonyms
from torchtitan_ext.data.storage.json_values import decoded, is_empty
from torchtitan_ext.data.storage.records import Record, lower_keys

_OPENAI_SIDES = {"preferred_output": "chosen", "non_preferred_output": "rejected"}
_SIDE_NAMES = (
    ("chosen", "preferred_output", "chosen_response"),
    ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
)
_PROMPT_NAMES = ("question", "query", "problem", "input", "context")


def in_usual_layout(record: Record, column_map: Mapping[str, str]) -> Record:
    """The row with the columns `chosen` and `rejected`, and with its prompt in `prompt` or `messages`."""
    record = without_blank_synonyms(record, column_map, _SIDE_NAMES)
    columns, _ = find_columns(record, column_map)
    read = {*columns.values(), *_PROMPT_NAMES, *_SIDE_NAMES[0], *_SIDE_NAMES[1]} - {columns.get("system")}
    record = with_json_cells(record, column_map, may_be_messages=read)

    named = {theirs.lower() for theirs in column_map.values()}  # these keep their names
    fields = _with_usual_sides(record) | {name: record.fields[name] for name in named & record.fields.keys()}
    columns, mapped = find_columns(replace(record, fields=fields), column_map)
    prompt, messages = columns.get("prompt", "prompt"), columns.get("messages", "messages")
    if "prompt" not in mapped and is_empty(fields.get(prompt)):
        others = [name for name in _PROMPT_NAMES if name in fields and name not in named]
        if not is_empty(fields.get(messages)):
            fields.pop(prompt, None)
        elif others:
            fields[prompt] = fields.pop(next((name for name in others if not is_empty(fields[name])), others[0]))
    if messages in fields and prompt not in fields and "chosen" in columns:
        fields[messages] = _before_response(fields[messages], fields[columns["chosen"]])
    return replace(record, fields=fields)


def _with_usual_sides(record: Record) -> dict[str, Any]:
    fields = {name: value for name, value in record.fields.items() if name not in _OPENAI_SIDES}
    fields |= {ours: record.fields[theirs] for theirs, ours in _OPENAI_SIDES.items() if theirs in record.fields}
    request = decoded(fields.get("input"))
    if isinstance(request, Mapping) and "messages" in request:  # OpenAI's, which has the tools in it too
        del fields["input"]
        fields |= lower_keys(request)
    if "rejected_response" in fields:
        return _with_rejected_response(replace(record, fields=fields))
    if "rejected_messages" in fields:
        fields["chosen"], fields["rejected"] = fields.pop("messages", None), fields.pop("rejected_messages")
    return fields


def _with_rejected_response(record: Record) -> dict[str, Any]:
    """ms-swift's layout is an instruction or a chat, with a response that stands against its last one."""
    fields, (columns, _) = dict(record.fields), find_columns(record, {})
    fields["rejected"] = rejected = fields.pop("rejected_response")
    if not is_empty(fields.setdefault("chosen", None)):
        return fields
    responses = (name for name in ("chosen_response", columns.get("completion", "")) if not is_empty(fields.get(name)))
    messages = decoded(fields.get(columns.get("messages", "")))
    if name := next(responses, None):
        fields["chosen"] = fields.pop(name)
    elif isinstance(messages, list) and all(isinstance(message, Mapping) for message in messages):
        # Several messages stand against all that follows the last user message, and a text against the last turn.
        replaced = ("assistant", "tool") if isinstance(as_messages(rejected), list) else ("assistant",)
        start = max((n + 1 for n, message in enumerate(messages) if role_of(message) not in replaced), default=0)
        fields[columns["messages"]], fields["chosen"] = messages[:start], messages[start:] or ""
    return fields


def _before_response(chat: Any, chosen: Any) -> Any:
    """The messages without the chosen response, which ends them in a row that is also meant for fine-tuning."""
    messages, response = as_messages(chat), as_messages(chosen)
    if not (isinstance(messages, list) and messages and role_of(last := messages[-1]) == "assistant"):
        return chat
    return messages[:-1] if response in ([last], last.get("content", last.get("value"))) else chat

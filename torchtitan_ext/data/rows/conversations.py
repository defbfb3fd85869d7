"""A row in any of the usual layouts, as a conversation, with a remark on each part of it that is left out."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torchtitan_ext.config.sections.data import OWN_TEMPLATE_VARIABLES
from torchtitan_ext.data.rows.messages import Chat, Message, map_texts
from torchtitan_ext.data.rows.tool_calls import ARGUMENT_KEYS, are_listed_in, is_padded, read_calls, read_tools, wrapped
from torchtitan_ext.data.storage.json_values import JSON_DECODER, Number, decoded, is_empty
from torchtitan_ext.data.storage.records import Record, lower_keys
from torchtitan_ext.data.storage.tables import Reformatted, Struct, WholeFloat, restored_row, table_remarks
from torchtitan_ext.errors import quoted

# The names that are recognised without `data.columns`, by the part that the column plays.
_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "prompt": ("instruction", "prompt"),
    "input": ("input", "context"),
    "completion": ("output", "completion", "response"),
    "tools": ("tools", "functions"),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
}
_OPTIONAL_PARTS = ("system", "input", "tools")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call
_CALL_KEYS = ("tool_calls", "function_call")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_KTO_LABELS = ("label", "kto_tag")  # false where KTO is to steer the model away from the response
_TWO_TURNS = (
    "a response follows another message of the assistant's, so a stop token comes between them. "
    "Put a turn's text and all of its calls in one message"
)

# How other trainers mark a response that is only context: each key, and the value that says so.
MARKS = dict.fromkeys(("weight", "train", "training", "trainable", "loss", "loss_mask"), False) | {"masked": True}
_TRUTH = dict.fromkeys(("true", "1", "1.0"), True) | dict.fromkeys(("false", "0", "0.0"), False)


def find_columns(record: Record, column_map: Mapping[str, str]) -> tuple[dict[str, str], set[str]]:
    """The column for each part that the row has (prompt, completion, ...), and the parts that the user named."""
    mapped = {}
    for ours, theirs in column_map.items():
        for part in (part for part, names in _COLUMNS.items() if ours in names):
            if theirs.lower() in record.fields:
                mapped[part] = theirs.lower()
            elif part not in _OPTIONAL_PARTS:
                raise record.error(f'data.columns names "{theirs}", but the columns are {record.column_names()}.')
    free = record.fields.keys() - mapped.values()
    usual = {part: name for part, names in _COLUMNS.items() for name in reversed(names) if name in free}
    return usual | mapped, set(mapped)


def without_blank_synonyms(
    record: Record, column_map: Mapping[str, str], more_synonyms: Sequence[Sequence[str]] = ()
) -> Record:
    """The row without each empty column that has a filled synonym.

    In a table that mixes layouts, each row has the other layouts' columns too, with nothing in them.
    """
    named, fields = {theirs.lower() for theirs in column_map.values()}, dict(record.fields)
    for names in (*_COLUMNS.values(), *more_synonyms):
        present = [name for name in names if name in fields and name not in named]
        blank = [name for name in present if is_empty(fields[name])]
        for name in blank if len(blank) < len(present) else ():
            del fields[name]
    return replace(record, fields=fields)


def choose_columns(record: Record, column_map: Mapping[str, str]) -> dict[str, str]:
    """The column for each part of the row's layout: either messages, or a prompt and a completion."""
    columns, mapped = find_columns(record, column_map)
    has_pair = "prompt" in columns and "completion" in columns
    pair_is_named = "prompt" in mapped or "completion" in mapped
    if "messages" in columns and not (has_pair and (pair_is_named or not record.fields[columns["messages"]])):
        return {part: columns[part] for part in ("system", "tools", "messages") if part in columns}
    if has_pair:
        return {part: name for part, name in columns.items() if part not in ("messages", "chosen", "rejected")}
    advice = 'Name yours with data.columns, such as ["prompt=question", "completion=answer"]'
    if "text" in record.fields:
        advice += ', or use training.dataset = "text" for plain text'
    if "chosen" in columns or record.fields.keys() & {"preferred_output", "rejected_response"}:
        advice += ', or use training.dataset = "preference" for pairs'
    raise record.error(
        'expected the columns "instruction" and "output", "prompt" and "completion", "messages" or "conversations", '
        f"but found {record.column_names()}. {advice}. In a CSV file, the very first row must be the header."
    )


def role_of(message: Mapping[str, Any]) -> str | None:
    return _ROLES.get(_speaker(message))


def _speaker(message: Mapping[str, Any]) -> str:
    entry = lower_keys(message)
    return str(entry.get("role") or entry.get("from")).strip().lower()


def conversation_of(record: Record, columns: Mapping[str, str]) -> list[Message]:
    return Conversation(record, columns).messages


class Conversation:
    """One row, read as a chat. Each column leaves `unread` as it is used, and the rest are warned of."""

    _ARGUMENT_KEYS: tuple[str, ...] = ARGUMENT_KEYS
    _TEXT_KEYS: tuple[str, ...] = ("text", "value")  # where a content part has its text

    def __init__(self, record: Record, columns: Mapping[str, str]) -> None:
        record = self._unpadded(record)
        self._record, self._columns = record, columns
        self.unread = dict(record.fields)
        self.remarks: list[str] = []
        self.messages = self._turns()
        self._add_system_column()
        self.chat = self._in_usual_form(Chat(self.messages, self._take_variables()))
        self.messages = list(self.chat.messages)
        if any(before.role == "assistant" and message.trained for before, message in pairwise(self.messages)):
            self.remarks.append(_TWO_TURNS)
        if self.unread:
            self._refuse_other_kinds_of_data()
        self.remarks += record.remarks_on(self.unread)

    def _unpadded(self, record: Record) -> Record:
        """The row without the nulls that a table pads with, which remain if the table is saved as JSON."""
        return replace(record, fields=restored_row(record.fields, {})) if is_padded(record.fields) else record

    def _in_usual_form(self, chat: Chat) -> Chat:
        """The chat with its tools as templates expect them, and with none of the null keys that a table adds."""
        if not (chat.variables or any(message.extras for message in chat.messages)):
            return chat
        variables = dict(chat.variables)
        tools = read_tools(self._record, variables.pop("tools", []), "tools")
        if tools and not are_listed_in("".join(m.content for m in chat.messages if m.role == "system"), tools):
            variables["tools"] = list(map(wrapped, tools))
        present = [replace(m, extras={key: x for key, x in m.extras.items() if x is not None}) for m in chat.messages]
        return Chat(present, variables)

    def _decode(self, text: str) -> Any:
        return JSON_DECODER.decode(text)

    def _take(self, part: str) -> Any:
        self.unread.pop(self._columns[part], None)
        return self._record.fields[self._columns[part]]

    def _take_text(self, part: str) -> str:
        return self._text(self._take(part), self._columns[part]) if part in self._columns else ""

    def _text(self, value: Any, name: str) -> str:
        self.remarks += [value.remark] if isinstance(value, Reformatted) else []
        return self._record.text(value, name)

    def _turns(self) -> list[Message]:
        if "messages" in self._columns:
            return self._take_messages("messages")
        if self._holds_messages("prompt"):
            prompt = [replace(message, trained=False) for message in self._take_messages("prompt")]
        else:
            request = "\n\n".join(text for text in map(self._take_text, ("prompt", "input")) if text.strip())
            prompt = [*self._take_history(), Message("user", request)]
        if self._holds_messages("completion"):
            return prompt + self._take_messages("completion")
        if "completion" not in self._columns:  # a prompt that is yet to be answered
            return prompt
        return [*prompt, Message("assistant", self._take_text("completion"), trained=True)]

    def _take_variables(self) -> dict[str, Any]:
        variables = decoded(self.unread.pop("chat_template_kwargs", None)) or {}
        if not isinstance(variables, Mapping) or variables.keys() & OWN_TEMPLATE_VARIABLES:
            raise self._record.error('"chat_template_kwargs" must be an object, such as {"enable_thinking": false}.')
        variables = {name: value for name, value in variables.items() if value is not None}
        if "tools" in self._columns and not is_empty(tools := decoded(self._take("tools"))):
            variables["tools"] = read_tools(self._record, tools, self._columns["tools"])
        return self._checked(variables, "the tools")

    def _holds_messages(self, part: str) -> bool:
        return part in self._columns and isinstance(self._record.fields[self._columns[part]], list)

    def _take_history(self) -> list[Message]:
        """Earlier turns, as pairs or as messages. Any other column of that name is left unread."""
        history = _as_list(self.unread.get("history"))
        if history is None:
            return []
        if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
            turns = (turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True))
            history = [{"role": role, "content": text} for role, text in turns]
        if not all(isinstance(entry, Mapping) for entry in history):
            return []
        del self.unread["history"]
        return self._messages(history)

    def _add_system_column(self) -> None:
        if "system" not in self._columns:
            return
        column = self._columns["system"]
        text = self._record.text(self._record.fields[column], column)
        own = [message.content for message in self.messages if message.role == "system"]
        if text.strip() and not own:
            self.messages.insert(0, Message("system", text))
        if text in own or not own:
            self._take("system")

    def _refuse_other_kinds_of_data(self) -> None:
        for column in _MEDIA:
            if not is_empty(self.unread.get(column)):
                raise self._record.error(
                    f'this row has "{column}", but only text can be trained, and its answer would be learnt without '
                    "that. Remove such rows, or the column if the answers do not depend on it."
                )
        for column in _KTO_LABELS:
            label = str(self.unread.get(column)).lower()
            if label == "false":
                raise self._record.error(
                    f'this row has "{column}": false, which marks a response to avoid, and here it would be taught. '
                    "Keep only the rows in which it is true, or remove the column if it means something else."
                )
            if label == "true":
                del self.unread[column]

    def _take_messages(self, part: str) -> list[Message]:
        entries = _as_list(self._take(part) or [], self._decode)
        if entries is None or not all(isinstance(entry, Mapping) for entry in entries):
            example = '[{"role": ..., "content": ...}]'
            raise self._record.error(f'"{self._columns[part]}" must be a JSON list of messages, such as {example}.')
        return self._messages(entries)

    def _messages(self, entries: Sequence[Mapping[str, Any]]) -> list[Message]:
        return self._joined([self._message(entry, number) for number, entry in enumerate(entries, start=1)], entries)

    def _joined(self, messages: list[Message], entries: Sequence[Mapping[str, Any]]) -> list[Message]:
        """Merge each message that is only a call into the assistant's turn before it.

        Otherwise the model would learn to stop between its text and its call.
        """
        turns: list[Message] = []
        for message, entry in zip(messages, entries, strict=True):
            if not (message.calls and _speaker(entry) in _CALLING_ROLES and turns and turns[-1].role == "assistant"):
                turns.append(message)
                continue
            turn = turns.pop()
            own = {key: value for key, value in turn.extras.items() if not is_empty(value)}
            calls = [*own.pop("tool_calls", ()), *message.extras["tool_calls"]]
            self.remarks += unread_keys({k: x for k, x in message.extras.items() if own.get(k, x) != x}, "a call")
            if turn.trained != message.trained:
                self.remarks.append("a turn's text or one of its calls is marked as context, so all of the turn is")
            extras = {**message.extras, **own, "tool_calls": calls}
            turns.append(Message(turn.role, turn.content, turn.trained and message.trained, extras))
        return turns

    def _message(self, written: Mapping[str, Any], number: int) -> Message:
        record, entry = self._record, lower_keys(written)
        calls = [call for key in _CALL_KEYS for call in self._calls(entry.pop(key, None), number)]
        for role_key, content_key in (("role", "content"), ("from", "value")):
            if entry.get(role_key) is not None and (calls or content_key in entry or isinstance(written, Struct)):
                break
        else:
            raise record.error(f'message {number} needs "role" and "content", or "from" and "value".')
        speaker, content = record.text(entry.pop(role_key), role_key), entry.pop(content_key, None)
        role = _ROLES.get(speaker.strip().lower())
        if role is None:
            raise record.error(
                f'message {number} has the role {quoted(speaker)}. Use "system", "user", "assistant" or "tool".'
            )
        if speaker.strip().lower() in _CALLING_ROLES:
            calls, content = [*calls, *read_calls(record, content, number, self._ARGUMENT_KEYS)], None
        if calls and role != "assistant":
            raise record.error(f'message {number} calls a tool, but its role is {quoted(speaker)}. Use "assistant".')
        if role == "tool" and _is_structured(content):
            result = self._checked(content, f"message {number}", has_own_order=True)
            content = json.dumps(result, ensure_ascii=False, default=str)
        text, is_trained = self._content(content, content_key, number), self._is_trained(role, entry)
        own_calls = {"tool_calls": self._checked(calls, f"message {number}")} if calls else {}
        return Message(role, text, is_trained, self._extras(entry, written, number) | own_calls)

    def _calls(self, value: Any, number: int) -> list[dict[str, Any]]:
        return [] if is_empty(value) else read_calls(self._record, value, number, self._ARGUMENT_KEYS)

    def _content(self, content: Any, key: str, number: int) -> str:
        if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
            return self._text(content, key)
        texts = []
        for part in map(dict, content):
            if (kind := part.pop("type", None)) != "text":
                raise self._record.error(
                    f'message {number} has a part of type {quoted(str(kind))}, and only "text" can be trained. '
                    "Remove such rows."
                )
            name = next((key for key in self._TEXT_KEYS if not is_empty(part.get(key))), self._TEXT_KEYS[-1])
            texts.append(self._record.text(part.pop(name, None), name))
            self.remarks += unread_keys(part, "a part of a message")
        return "".join(texts)

    def _is_trained(self, role: str, entry: dict[str, Any]) -> bool:
        is_trained = role == "assistant"
        for key, if_left_out in MARKS.items():
            if is_empty(value := entry.get(key)):
                continue
            truth = _TRUTH.get(str(value).strip().lower())
            if truth is None:
                self.remarks.append(f'"{key}" is neither 0 nor 1 in a message, and is not applied')
            elif truth == if_left_out:
                is_trained = False
            elif role != "assistant":
                self.remarks.append(f'"{key}" asks that a {role} message be trained, but only responses are')
        return is_trained

    def _extras(self, entry: dict[str, Any], written: Mapping[str, Any], number: int) -> dict[str, Any]:
        """A message's remaining keys, in their original spelling, for the template to read."""
        if not entry:
            return {}
        record = self._record
        if media := [key for key in _MEDIA if not is_empty(entry.get(key))]:
            raise record.error(f'message {number} has "{media[0]}", but only text can be trained. Remove such rows.')
        spellings = {str(key).strip().lower(): key for key in written}
        extras = {spellings.get(key, key): value for key, value in entry.items()}
        self.remarks += unread_keys({key: extras.pop(key, None) for key in ("role", "content")}, "a message")
        marks = {key: extras.pop(key) for key in list(extras) if key in MARKS and isinstance(extras[key], WholeFloat)}
        return self._checked(extras, f"message {number}") | {key: int(mark) for key, mark in marks.items()}

    def _checked(self, value: Any, name: str, has_own_order: bool = False) -> Any:
        """The value with its strings validated and its JSON numbers parsed. Notes what a table has changed in it."""
        self.remarks += table_remarks(value, has_own_order)
        record = self._record
        return map_texts(value, lambda x: json.loads(x[:1000]) if isinstance(x, Number) else record.text(x, name))


def _is_structured(content: Any) -> bool:
    """Whether a tool's result is a JSON object or array, and not text or a list of content parts."""
    if isinstance(content, list):
        return not content or not all(isinstance(part, dict) and "type" in part for part in content)
    return isinstance(content, Mapping)


def unread_keys(entry: Mapping[str, Any], of_what: str) -> list[str]:
    return [f"the key {quoted(key)} of {of_what} is not read" for key, value in entry.items() if not is_empty(value)]


def _as_list(value: Any, decode: Callable[[str], Any] = JSON_DECODER.decode) -> list[Any] | None:
    if isinstance(value, str):  # as in a CSV file
        try:
            value = decode(value)
        except (ValueError, RecursionError):
            return None
    return list(map(decoded, value)) if isinstance(value, list | tuple) else None

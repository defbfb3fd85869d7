"""Tools and their calls in any of the usual spellings, as transformers' chat templates expect them."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torchtitan_ext.data.storage.json_values import decoded, is_empty
from torchtitan_ext.data.storage.records import Record
from torchtitan_ext.errors import quoted

_EXAMPLE = '{"name": "get_time", "arguments": {"city": "Oslo"}}'
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # the last two are LangChain's and Anthropic's
_TAGGED = re.compile(r"\s*<(?P<tag>\w+)>\s*(?P<result>.*?)\s*</(?P=tag)>\s*", re.DOTALL)


def read_tools(record: Record, value: Any, column: str) -> list[Any]:
    tools = decoded(value)
    tools = [decoded(tool) for tool in tools] if isinstance(tools, list | tuple) else [tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise record.error(f'"{column}" must be a JSON list of objects, one for each tool. Mend it, or remove it.')
    return tools


def read_calls(
    record: Record, value: Any, number: int, argument_keys: Sequence[str] = ARGUMENT_KEYS
) -> list[dict[str, Any]]:
    """The calls of message `number`, each as `{"type": "function", "function": {"name": ..., "arguments": ...}}`."""
    calls = decoded(value)
    calls = calls if isinstance(calls, list | tuple) else [calls]
    return [_call(record, decoded(call), number, argument_keys) for call in calls]


def _call(record: Record, written: Any, number: int, argument_keys: Sequence[str]) -> dict[str, Any]:
    if not isinstance(written, Mapping):
        raise record.error(f"message {number} has a tool call that is no JSON object. Write it as {_EXAMPLE}.")
    call = {key: value for key, value in written.items() if value is not None}
    if not isinstance(function := decoded(call.pop("function", None)), Mapping):
        function = {key: call.pop(key) for key in list(call) if key not in ("id", "type")}
    function = dict(function)
    if not isinstance(name := function.get("name"), str) or is_empty(name):
        raise record.error(f"message {number} has a tool call with no name. Write it as {_EXAMPLE}.")
    key = next((key for key in argument_keys if key in function), "arguments")
    written_arguments = function.get(key) if key == "arguments" else function.pop(key)  # which keeps its place
    # An empty object stays itself, since one from a table knows that it has lost nulls.
    is_blank = is_empty(written_arguments) and not isinstance(written_arguments, Mapping)
    arguments = {} if is_blank else decoded(written_arguments)
    if not isinstance(arguments, Mapping):
        raise record.error(
            f"in message {number}, the arguments of {quoted(name)} are no JSON object. Write the call as {_EXAMPLE}."
        )
    return {"type": "function", **call, "function": function | {"arguments": arguments}}


def wrapped(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """A bare schema as `{"type": "function", "function": schema}`, which is what templates read."""
    if "function" in tool or "name" not in tool or tool.get("type", "function") != "function":
        return tool
    renames = {} if "parameters" in tool else {"input_schema": "parameters"}  # Anthropic's name
    return {"type": "function", "function": {renames.get(key, key): x for key, x in tool.items() if key != "type"}}


def schema_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def is_padded(row: Mapping[str, Any]) -> bool:
    """Whether a row has a table's nulls. No one writes a parameter as null, or a user's `tool_calls`."""
    items = [item for value in row.values() if isinstance(value, list) for item in value if isinstance(item, Mapping)]
    parameters = (each for item in items if isinstance(each := schema_of(item).get("parameters"), Mapping))
    declared = (each.get("properties", each) for each in parameters)
    if any(isinstance(each, Mapping) and None in each.values() for each in declared):
        return True
    return any(item.get("role") == "user" and item.get("tool_calls", ()) is None for item in items)


def are_listed_in(text: str, tools: Sequence[Mapping[str, Any]]) -> bool:
    """Whether the text has every key and string of the schemas in quotes, as JSON or as Python writes them."""
    words = (word for tool in tools for word in _words(schema_of(tool)))
    return all(any(x in text for x in (json.dumps(w), json.dumps(w, ensure_ascii=False), repr(w))) for w in words)


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from _words(item)


def untagged_results(text: str, template: str) -> list[str]:
    """The results in a tool's message, without any tags around them that the template would write again."""
    results, position = [], 0
    while (found := _TAGGED.match(text, position)) and all(f"<{x}{found['tag']}>" in template for x in ("", "/")):
        results.append(found["result"])
        position = found.end()
    return results if results and position == len(text) else [text]

"""Tools and their calls in any of the usual spellings, as transformers' chat templates expect them."""

from collections.abc import Mapping
from typing import Any

from torchtitan_ext.data.records import JSON_DECODER, Record, is_empty
from torchtitan_ext.errors import quoted

_EXAMPLE = '{"name": "get_time", "arguments": {"city": "Oslo"}}'


def decoded(value: Any) -> Any:
    """Tables often hold a structure as JSON text. Text that is no JSON is returned as it is."""
    try:
        return JSON_DECODER.decode(value) if isinstance(value, str) else value
    except ValueError:
        return value


def read_tools(record: Record, value: Any, column: str) -> list[Any]:
    tools = decoded(value)
    tools = [decoded(tool) for tool in tools] if isinstance(tools, list | tuple) else [tools]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise record.error(f'"{column}" must be a JSON list of objects, one for each tool. Mend it, or remove it.')
    return tools


def read_calls(record: Record, value: Any, number: int) -> list[dict[str, Any]]:
    """Of message `number`. Each is `{"type": "function", "function": {"name": ..., "arguments": {...}}}`."""
    calls = decoded(value)
    return [_call(record, decoded(call), number) for call in (calls if isinstance(calls, list | tuple) else [calls])]


def _call(record: Record, written: Any, number: int) -> dict[str, Any]:
    if not isinstance(written, Mapping):
        raise record.error(f"message {number} has a tool call that is no JSON object. Write it as {_EXAMPLE}.")
    call = {key: value for key, value in written.items() if value is not None}
    if not isinstance(function := decoded(call.pop("function", None)), Mapping):
        function = {key: call.pop(key) for key in list(call) if key not in ("id", "type")}
    function = dict(function)
    if not isinstance(name := function.get("name"), str) or is_empty(name):
        raise record.error(f"message {number} has a tool call with no name. Write it as {_EXAMPLE}.")
    written_arguments = function.pop("parameters", None) if "arguments" not in function else function["arguments"]
    arguments = {} if is_empty(written_arguments) else decoded(written_arguments)
    if not isinstance(arguments, Mapping):
        raise record.error(
            f"in message {number}, the arguments of {quoted(name)} are no JSON object. Write the call as {_EXAMPLE}."
        )
    return {"type": "function", **call, "function": function | {"arguments": arguments}}

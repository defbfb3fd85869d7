"""JSON as rows hold it: numbers keep their spelling, and a repeated key is not lost."""

import json
from typing import Any


class Number(str):
    """A JSON number as it was spelled, so that 2.50 as an answer is the same as in a CSV file."""


def is_empty(value: Any) -> bool:
    """Whether the value holds nothing. Tables fill what a row lacks with null, NaN or nothing."""
    if isinstance(value, str):
        return not value.strip()
    return not value if isinstance(value, list | tuple | dict) else value is None or value != value


def keeping_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dict in which a repeated key has its last value. An earlier value is kept as "KEY (repeated)", to warn of."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        fields |= {f"{key} (repeated)": value for key, value in pairs if not is_empty(value) and value != fields[key]}
    return fields


JSON_DECODER = json.JSONDecoder(object_pairs_hook=keeping_repeats, parse_int=Number, parse_float=Number, strict=False)


def decoded(value: Any) -> Any:
    """The structure that a string holds as JSON, as is common in tables. Any other value is returned as it is."""
    try:
        return JSON_DECODER.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value

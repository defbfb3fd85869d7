"""The rows of an Arrow table, as near as it can tell to the JSON that they were made from.

A column has one type for all its rows. So an object gains a null for each key that only other rows have, its keys
take one order, and 3 becomes 3.0 beside 0.5. This undoes what it can, and marks each value that may still differ, so
that a row gets a remark only if such a value is trained on.
"""

from collections.abc import Iterator, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import numpy as np

from torchtitan_ext.data.storage.json_values import Number, decoded

_ADVICE = "To train it exactly, save the rows as JSON Lines, or the column as JSON text"
PADDED = (
    "a table has padded tools or arguments with null for other rows' keys. Every such null is left out, even one "
    f"that was meant, and the keys are in the table's order. {_ADVICE}"
)
ONE_ORDER = f"the table has one order of keys for all rows, so those of a tool or a call may be reordered. {_ADVICE}"


class Struct(dict[str, Any]):
    """An object from a table, without its nulls."""

    was_padded = False


class Reformatted(str):
    """A value whose spelling the table has not kept."""

    remark = f"the table holds a date or a time without its spelling, so it is trained in ISO form. {_ADVICE}"


class WholeFloat(Reformatted, Number):
    remark = f"the table cannot tell 3 from 3.0, so a whole number is trained without its point. {_ADVICE}"


def restored_row(row: Mapping[str, Any], types: Mapping[str, Any], is_decoded: bool = False) -> dict[str, Any]:
    """The row without its padding. `types` are Arrow's, by column. A row from `datasets` has its JSON decoded."""

    def restored(value: Any, kind: Any) -> Any:
        if getattr(kind, "extension_name", None) == "arrow.json":
            return value if is_decoded else decoded(value)
        if isinstance(value, dict) and not isinstance(value, Struct):
            struct = Struct({key: restored(x, _field_type(kind, key)) for key, x in value.items() if x is not None})
            struct.was_padded = len(struct) < len(value)
            return struct
        if isinstance(value, list) and hasattr(kind, "item_type"):  # a map, which comes as pairs
            return {key: restored(item, kind.item_type) for key, item in value}
        if isinstance(value, list):
            return [restored(item, getattr(kind, "value_type", None)) for item in value]
        return _scalar(value, kind)

    return {name: restored(value, types.get(name)) for name, value in row.items()}


def _field_type(struct: Any, name: str) -> Any:
    return struct.field(name).type if hasattr(struct, "get_field_index") and struct.get_field_index(name) >= 0 else None


def _scalar(value: Any, kind: Any) -> Any:
    if isinstance(value, Number) and value.endswith(".0"):  # the table has been saved as JSON
        return WholeFloat(value.removesuffix(".0"))
    if isinstance(value, float):
        if value.is_integer() and abs(value) < 1e16:
            return WholeFloat(int(value))
        return float(str(np.float32(value))) if getattr(kind, "bit_width", 64) == 32 else value
    if isinstance(value, datetime) and value.timetz() == time():  # Arrow reads "2024-05-01" as its midnight
        value = value.date()
    if isinstance(value, date | time):
        return Reformatted(value.isoformat())
    return Number(value) if isinstance(value, Decimal) else value


def table_remarks(value: Any, has_own_order: bool = False) -> Iterator[str]:
    """The remarks on what a table has not kept of `value`. Rows differ in how they order arguments and properties."""
    if isinstance(value, Reformatted):
        yield value.remark
    elif isinstance(value, Struct) and (value.was_padded or (has_own_order and len(value) > 1)):
        yield PADDED if value.was_padded else ONE_ORDER
    if isinstance(value, Mapping):
        for key, item in value.items():
            if key == "properties" and isinstance(item, Struct) and len(item) > 1 and not item.was_padded:
                yield ONE_ORDER
            yield from table_remarks(item, has_own_order or key == "arguments")
    elif isinstance(value, list):
        for item in value:
            yield from table_remarks(item, has_own_order)

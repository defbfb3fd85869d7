"""The rows of JSON, JSON Lines, CSV, Parquet and Arrow files, one at a time, each with its place in the file."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from torchtitan_ext.data.storage.files import format_suffix, open_text
from torchtitan_ext.data.storage.json_values import JSON_DECODER, is_empty, keeping_repeats
from torchtitan_ext.data.storage.tables import restored_row
from torchtitan_ext.errors import UserError, optional_import, quoted

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
RECORD_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".arrow")
MAX_TABLE_CHARS = 100_000_000
_READ_CHARS = 1 << 16
_LONGEST_LITERAL_CHARS = 12  # an error this near the end of the buffer may be a cut `-Infinity` or `\uXXXX`
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were concatenated have byte order marks inside
_WRAPPER = re.compile(r'\{\s*"(data|rows|records|items|examples|train)"\s*:\s*\[\s*(?=\{)', re.IGNORECASE)
# pandas writes one object: by default of columns, each an object of row numbers, or else of row numbers.
_PANDAS_TABLE = re.compile(r'\{\s*(?:(?P<by_row>"\d+"\s*:\s*\{)|"[^"]*"\s*:\s*\{\s*"\d+"\s*:)')


RowRestorer = Callable[..., dict[str, Any]]  # as `restored_row`


@dataclass(frozen=True)
class Record:
    where: str
    fields: dict[str, Any]  # by lower-case name

    @classmethod
    def of(cls, where: str, fields: Mapping[str, Any]) -> "Record":
        return cls(where, lower_keys(fields))

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}")

    def text(self, value: Any, name: str) -> str:
        """A value of this row as text. Numbers count as text, and null as none."""
        if isinstance(value, str):
            try:
                value.encode()
            except UnicodeEncodeError as error:
                half = ascii(value[error.start])
                raise self.error(f'"{name}" has {half}, which is half of a character. Remove it.') from None
            return str(value)
        if isinstance(value, list | tuple | dict | bytes):
            kind = "an object" if isinstance(value, dict) else "binary" if isinstance(value, bytes) else "a list"
            raise self.error(f'"{name}" is {kind}, where text is expected. Make it a string.')
        if value is None or value != value:  # NaN is how pandas writes a missing value
            return ""
        return json.dumps(value) if isinstance(value, bool) else str(value)

    def column_names(self) -> str:
        return ", ".join(map(quoted, list(self.fields)[:20])) or "none"

    def remarks_on(self, unread: Iterable[str]) -> list[str]:
        return [f"the column {quoted(name)} is not read" for name in unread if not is_empty(self.fields[name])]


def lower_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    return keeping_repeats([(str(name).strip().lower(), value) for name, value in fields.items()])


def too_long(where: str, max_chars: int) -> UserError:
    return UserError(
        f"{where}: this row is longer than {max_chars:,} characters. Look for a quote that is not closed, "
        "or raise data.max_row_chars."
    )


def read_records(
    path: Path, max_chars: int, *, csv_reader: "type[CsvReader] | None" = None, restore: RowRestorer = restored_row
) -> Iterator[Record]:
    suffix = format_suffix(path)
    if suffix in (".parquet", ".arrow"):
        yield from _table_records(path, suffix, restore)
        return
    with open_text(path) as file:
        looks_like_json = file.read(256).lstrip().startswith(("{", "["))
        file.seek(0)
        if suffix in _JSON_SUFFIXES or (suffix not in RECORD_SUFFIXES and looks_like_json):
            yield from _JsonReader(file, path, max_chars)
        else:
            yield from (csv_reader or CsvReader)(file, path, max_chars)


class _JsonReader:
    """Finds the rows of a JSON or JSON Lines file, and has `json` parse each. Only one is in memory at a time.

    Rows may be in an array or not, and on one line each or not. `json.load` would hold the whole file. Streaming
    parsers such as ijson respell numbers, drop repeated keys, reject a comma between lines, and give no line number.
    """

    def __init__(self, file: TextIO, path: Path, max_chars: int) -> None:
        self.file, self.path, self.max_chars = file, path, max_chars
        self.buffer, self.offset, self.line = "", 0, 1

    def __iter__(self) -> Iterator[Record]:
        closers = []  # the brackets that must still close the array of rows, innermost last
        if self._peek() and (wrapper := _WRAPPER.match(self.buffer, self.offset)):
            self._advance(wrapper.end())
            closers = ["}", "]"]
        elif table := _PANDAS_TABLE.match(self.buffer, self.offset):
            yield from self._pandas_rows(by_row=bool(table["by_row"]))
        while char := self._peek():
            if char == "{" and closers != ["}"]:
                yield Record.of(self._where, self._decode(self.max_chars))
                continue
            if char == "[" and not closers:
                closers.append("]")
            elif closers and char == closers[-1]:
                closers.pop()
            else:
                found = self.buffer[self.offset : self.offset + 30].partition("\n")[0]
                raise UserError(f"{self._where}: found {found!r} where a row should begin. Each row is a JSON object.")
            self._advance(self.offset + 1)
        if closers:
            raise UserError(f"{self._where}: the file ends before its closing {closers[-1]}. Was it cut short?")

    def _pandas_rows(self, by_row: bool) -> Iterator[Record]:
        where, table = self._where, self._decode(max(self.max_chars, MAX_TABLE_CHARS))
        if not all(isinstance(entry, dict) for entry in table.values()):  # a row that only begins like one
            yield Record.of(where, table)
            return
        for index in table if by_row else dict.fromkeys(index for column in table.values() for index in column):
            row = table[index] if by_row else {name: column.get(index) for name, column in table.items()}
            yield Record.of(f"{self.path}, row {index[:40]}", row)

    @property
    def _where(self) -> str:
        return f"{self.path}:{self.line}"

    def _advance(self, offset: int) -> None:
        self.line += self.buffer.count("\n", self.offset, offset)
        self.offset = offset

    def _read_more(self) -> bool:
        more = self.file.read(max(_READ_CHARS, len(self.buffer) - self.offset))
        self.buffer, self.offset = self.buffer[self.offset :] + more, 0
        return bool(more)

    def _peek(self) -> str:
        """Skip what separates rows, and return the next character, or "" at the end of the file."""
        while True:
            gap = _BETWEEN_ROWS.match(self.buffer, self.offset)
            self._advance(gap.end() if gap else self.offset)
            if self.offset < len(self.buffer) or not self._read_more():
                return self.buffer[self.offset : self.offset + 1]

    def _decode(self, max_chars: int) -> dict[str, Any]:
        """Parse the next object. If the buffer ends inside it, read more and parse it again."""
        while True:
            try:
                fields, end = JSON_DECODER.raw_decode(self.buffer, self.offset)
                break
            except RecursionError:
                raise UserError(f"{self._where}: this row is nested too deeply to be read. Remove it.") from None
            except json.JSONDecodeError as error:
                line = self.line + self.buffer.count("\n", self.offset, error.pos)
                cut_off = error.msg.startswith("Unterminated") or len(self.buffer) - error.pos < _LONGEST_LITERAL_CHARS
                if cut_off and len(self.buffer) - self.offset > max_chars:
                    raise too_long(self._where, max_chars) from None
                if not (cut_off and self._read_more()):
                    problem = error.msg.removesuffix(" at") + (f" on line {line}" if line != self.line else "")
                    raise UserError(f"{self._where}: this row is not valid JSON ({problem}). Mend it.") from None
        if end - self.offset > max_chars:
            raise too_long(self._where, max_chars)
        self._advance(end)
        return fields


class CsvReader:
    """The rows of a CSV or TSV file, parsed by the `csv` module. The header names the columns and the delimiter.

    `csv.Sniffer` is not used: it rejects a file of one column, and can take an apostrophe for the quote character.
    """

    def __init__(self, file: TextIO, path: Path, max_chars: int) -> None:
        self.file, self.path, self.max_chars = file, path, max_chars
        self.lines_read, self.row_line, self.row_chars = 0, 1, 0

    def __iter__(self) -> Iterator[Record]:
        rows = self._rows()
        header = _as_names(next(rows, []))
        if twice := next((name for name, count in Counter(header).items() if name and count > 1), None):
            raise UserError(f"{self._where}: two columns are called {quoted(twice)}. Rename one.")
        named = max((number for number, name in enumerate(header, start=1) if name), default=0)
        width = self._width(header, named)
        columns = [name or f"unnamed {number}" for number, name in enumerate(header, start=1)][:width]
        for cells in rows:
            names = _as_names(cells)
            if any(names[width:]) or len(cells) < named:
                count = max(number for number, name in enumerate(names, start=1) if name or number <= named)
                raise UserError(
                    f"{self._where}: this row has {count} cell(s), but the header, which must be the first row, "
                    f"has {named}. Text with a delimiter or a line break in it needs double quotes around it."
                )
            if names != header:  # files that were concatenated repeat it
                yield Record(self._where, dict(zip(columns, cells, strict=False)))

    def _width(self, header: Sequence[str], named: int) -> int:
        """The number of columns. A cell in the padding that spreadsheets add comes from a delimiter without quotes."""
        return named

    @property
    def _where(self) -> str:
        return f"{self.path}:{self.row_line}"

    def _rows(self) -> Iterator[list[str]]:
        # The limit is the process's, so it is only ever raised. Ours is applied in `_lines`.
        csv.field_size_limit(max(csv.field_size_limit(), min(self.max_chars + 1, 2**31 - 1)))
        lines = self._lines()
        first = next((line for line in lines if line.strip()), "")
        if declared := re.fullmatch(r'"?sep=([,;\t|])"?\n', first):  # Excel's own way to name the delimiter
            delimiter, first = declared[1], next(lines, "")
        else:
            delimiter = max(",;\t|", key=first.count)
        self.row_line = self.lines_read
        spaced = f"{delimiter} " in first
        try:
            for cells in csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True):
                if any(cell.strip("\ufeff \t\n") for cell in cells):
                    yield cells
                self.row_line, self.row_chars = self.lines_read + 1, 0
        except csv.Error as error:
            raise UserError(
                f"{self._where}: this row is not valid CSV ({error}). "
                'Look for a quote that is not closed; inside quotes, a quote is written "".'
            ) from None

    def _lines(self) -> Iterator[str]:
        """The file's lines, with a limit on each row. `csv` limits only a cell, after it has read the whole line."""
        while line := self.file.readline(self.max_chars + 1):
            self.lines_read += 1
            self.row_chars += len(line)
            if self.row_chars > self.max_chars:
                raise too_long(self._where, self.max_chars)
            yield line


def _as_names(cells: list[str]) -> list[str]:
    return [cell.strip("\ufeff \t").lower() for cell in cells]


def _table_records(path: Path, suffix: str, restore: RowRestorer) -> Iterator[Record]:
    pyarrow = optional_import("pyarrow", f"Reading {path}", "datasets")
    try:
        batches = _parquet_batches(path) if suffix == ".parquet" else _arrow_batches(path)
        slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
        typed = ((part.to_pylist(), {field.name: field.type for field in part.schema}) for part in slices)
        for number, row in enumerate((restore(row, types) for rows, types in typed for row in rows), start=1):
            yield Record.of(f"{path}, row {number}", row)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} as {suffix[1:].capitalize()}: {error}") from None


def _parquet_batches(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield from file.iter_batches(batch_size=256)


def _arrow_batches(path: Path) -> Iterator[Any]:
    """Read either of Arrow's formats: `save_to_disk` writes the stream format, and other tools the file format."""
    import pyarrow.ipc

    with path.open("rb") as file:
        if file.peek(6).startswith(b"ARROW1"):
            reader = pyarrow.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pyarrow.ipc.open_stream(file)

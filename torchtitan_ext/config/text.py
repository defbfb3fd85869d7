"""A user's text file, in UTF-8 or as Windows and spreadsheets save it."""

from json import detect_encoding
from pathlib import Path

from torchtitan_ext.errors import UserError

__all__ = ["HEAD_BYTES", "detect_encoding", "read_text"]

HEAD_BYTES = 4096  # enough to tell what a file is


def read_text(path: str | Path) -> str:
    """The whole of a small text file, with `\\n` for every kind of line ending."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, errors="replace").count("\n") + 1
        raise UserError(f"{path}:{line}: this is not valid {error.encoding.upper()}. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")

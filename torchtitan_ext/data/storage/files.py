"""Finding a user's data files, and opening them however they were saved."""

import bz2
import glob
import gzip
import hashlib
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO, TypeVar

from torchtitan_ext.config.text import HEAD_BYTES, detect_encoding
from torchtitan_ext.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")
_DECOMPRESSORS: dict[tuple[bytes, ...], Callable[..., Any]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ",): lzma.open,
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): zstd.open,  # pzstd begins with a frame that is skipped
}
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Office file. Unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_CHUNK_CHARS = 1 << 16
_FINGERPRINT_BYTES = 64 << 20
_SAMPLE_BYTES = 4096


def format_suffix(path: Path) -> str:
    """The suffix that names the format, in lower case: `.jsonl` for `train.JSONL.gz`."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED_SUFFIXES else path).suffix.lower()


def find_files(location: str, suffixes: Collection[str]) -> list[Path]:
    """The file, the glob's matches, or the files at any depth of the folder that have one of `suffixes`."""
    path = Path(location).expanduser()
    if path.is_dir():
        visible = (p for p in path.rglob("*") if not any(part[0] == "." for part in p.relative_to(path).parts))
        files = [file for file in visible if format_suffix(file) in suffixes and not file.is_dir()]
        problem = f"The folder {path} has no file that ends in {', '.join(suffixes)}"
    elif path.is_file():
        return [path]
    elif path.exists():
        raise UserError(f"{path} is a pipe or a device, but data is read more than once. Save it to a file first.")
    else:
        files = [file for file in map(Path, glob.glob(str(path), recursive=True)) if file.is_file()]  # noqa: PTH207
        problem = f"There is no file at {path.absolute()}"
    if not files:
        raise UserError(f"{problem}. Set dataset_path to a file, folder, glob or hub data set (`owner/name`).")
    return sorted(files)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as text: decompressed, decoded, and with `\\n` for every kind of line ending."""
    with _explaining_errors(path), _open_bytes(path) as file:
        head = file.read(HEAD_BYTES)
        for signature, what in _NOT_TEXT.items():
            if head.startswith(signature):
                raise UserError(f"{path} is {what}.")
        file.seek(0)
        encoding = detect_encoding(head)
        try:
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            where = f"{path}:{_first_undecodable_line(path, encoding)}"
            name = encoding.upper().removesuffix("-SIG")
            raise UserError(f"{where}: this is not valid {name}. Save the file as UTF-8.") from None


def text_chunks(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        while chunk := file.read(_CHUNK_CHARS):
            yield chunk


def fingerprint(files: Sequence[Path]) -> str:
    """A hash of the files' sizes and contents, not their names. Beyond 64 MiB, it reads evenly spaced samples."""
    sizes = []
    for path in files:
        with _explaining_errors(path):
            sizes.append(path.stat().st_size)
    stride = _SAMPLE_BYTES * (1 + sum(sizes) // _FINGERPRINT_BYTES)
    digest = hashlib.sha256(repr(sizes).encode())
    for path, size in zip(files, sizes, strict=True):
        with _explaining_errors(path), path.open("rb") as file:
            for offset in range(0, size, stride):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


class WatchedFiles:
    """Files that are read again and again in a run, and must stay what they were when it began."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._files, self._stamps = files, {path: _stamp(path) for path in files}
        self.fingerprint = fingerprint(files)

    def watching(self, path: Path, items: Iterable[T]) -> Iterator[T]:
        """What is read from `path`, as long as it has not changed."""
        self._check(path)
        for item in items:
            self._check(path)
            yield item
        self._check(path)

    def _check(self, path: Path) -> None:
        if _stamp(path) == self._stamps[path]:
            return
        stamps = {file: _stamp(file) for file in self._files}
        if fingerprint(self._files) != self.fingerprint:  # else it was only touched, or copied back
            raise UserError(f"{path} has changed during the run. Put it back as it was, or start a new run on it.")
        self._stamps = stamps


def _stamp(path: Path) -> tuple[int, int, int]:
    with _explaining_errors(path):
        status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _open_bytes(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        head = file.read(16)
    return next((opener for marks, opener in _DECOMPRESSORS.items() if head.startswith(marks)), open)(path, "rb")


@contextmanager
def _explaining_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path}: {cause}.") from None


def _first_undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with io.TextIOWrapper(_open_bytes(path), encoding, errors="replace") as file:
        while chunk := file.read(_CHUNK_CHARS):
            good, bad, _ = chunk.partition("\N{REPLACEMENT CHARACTER}")
            line += good.count("\n")
            if bad:
                break
    return line

"""Progress of long loads, on standard error. Quick work shows nothing."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

QUIET_SECONDS = 1.0
SECONDS_BETWEEN_LINES = 15.0


def track(iterable: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items, while rank 0 shows a bar on a terminal, or a line now and then in a log."""
    items = iter(iterable)
    if os.environ.get("RANK", "0") != "0":
        yield from items
        return
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    started = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if time.monotonic() - started >= QUIET_SECONDS and done != total:
            show = _with_bar if sys.stderr.isatty() else _with_lines
            yield from show(items, description, done, total)
            return


def _with_bar(items: Iterator[T], description: str, done: int, total: int | None) -> Iterator[T]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    # Standard output is left alone, since it may carry a command's JSON.
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        bar.console.show_cursor(True)  # or a rank that is killed would leave the terminal without one
        task = bar.add_task(description, total=total, completed=done)
        for item in items:
            yield item
            bar.advance(task)


def _with_lines(items: Iterator[T], description: str, done: int, total: int | None) -> Iterator[T]:
    def write_line() -> float:
        count = f"{done:,}/{total:,} ({done / total:.0%})" if total else f"{done:,}"
        with suppress(OSError):  # a log that nobody reads any more must not end a save
            print(f"{description}: {count}", file=sys.stderr, flush=True)
        return time.monotonic()

    written_at = write_line()
    for item in items:
        yield item
        done += 1
        if done == total or time.monotonic() - written_at >= SECONDS_BETWEEN_LINES:
            written_at = write_line()

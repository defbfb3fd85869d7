"""Which ranks log, and how."""

import logging
import os
import sys
import warnings

from torchtitan_ext.errors import UserError, printable

FORMAT = "[titan] %(asctime)s - %(name)s - %(levelname)s - %(message)s"


def logging_ranks(ranks: int) -> set[int]:
    """The ranks that `LOG_RANK` names."""
    value = os.environ.get("LOG_RANK", "").strip() or "0"
    names = value.replace(",", " ").split()
    chosen = {int(name) for name in names if name.isdecimal() and int(name) < ranks}
    if not chosen or not all(name.isdecimal() for name in names):
        raise UserError(f"LOG_RANK is {value!r}. It must list ranks from 0 to {ranks - 1}, such as LOG_RANK=0.")
    return chosen


def start_logging(prefix: str = "", level: int = logging.INFO) -> None:
    handler = _Handler(sys.stdout)
    handler.setFormatter(SafeFormatter(prefix + FORMAT))
    logger = logging.getLogger("torchtitan_ext")
    logger.handlers = [handler]
    logger.setLevel(level)
    logger.propagate = False


def start_rank_logging(rank: int, ranks: int) -> None:
    chosen = logging_ranks(ranks)
    start_logging("" if chosen == {0} else f"[rank{rank}]:", logging.INFO if rank in chosen else logging.ERROR)
    if rank not in chosen:
        warnings.simplefilter("ignore")


class SafeFormatter(logging.Formatter):
    """Messages quote users' files, whose control codes must not reach a terminal. A step's line may have colours."""

    def format(self, record: logging.LogRecord) -> str:
        return super().format(record) if getattr(record, "has_colors", False) else printable(super().format(record))


class _Handler(logging.StreamHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ctrl-C also ends the `tee` or `less` that reads the log. The run must still get to save."""
        if isinstance(sys.exception(), OSError):
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.stream.fileno())
        else:
            super().handleError(record)

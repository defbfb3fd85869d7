"""Counts the remarks on rows: the warnings about a part that is neither trained nor shown as context."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

logger = logging.getLogger(__name__)

_MAX_REMARKS = 50
_OTHERS = "other keys or columns are not read"

SPELLED_OUT = (
    "a special token is typed in the text, and is trained as its letters. "
    "--data.parse_special_tokens reads it as the token"
)


@dataclass
class Account:
    """For each remark, how many rows have it and where the first one is."""

    rows: Counter[str] = field(default_factory=Counter)  # by remark
    first: dict[str, str] = field(default_factory=dict)  # where, by remark
    warns_at_once: bool = False  # for a stream, which has no end at which to count

    def note(self, where: str, remarks: Iterable[str]) -> None:
        """Count the remarks on one row. Call it once for each row."""
        for remark in dict.fromkeys(self._within_limit(remark) for remark in remarks):
            if self.warns_at_once and remark not in self.rows:
                logger.warning("%s: %s. `torchtitan-ext data --check` counts such rows.", where, remark)
            self.rows[remark] += 1
            self.first.setdefault(remark, where)

    def _within_limit(self, remark: str) -> str:
        is_about_a_name = '"' in remark  # a file can have any number of names
        return _OTHERS if is_about_a_name and remark not in self.rows and len(self.rows) >= _MAX_REMARKS else remark

    def warn(self, of_what: str) -> None:
        if self.rows:
            lines = (f"\n  {n:,} row(s), first at {self.first[remark]}: {remark}." for remark, n in self.rows.items())
            logger.warning("Some of %s is not trained as it is written:%s", of_what, "".join(lines))

    def as_json(self) -> list[dict[str, str | int]]:
        return [{"remark": remark, "rows": rows, "first": self.first[remark]} for remark, rows in self.rows.items()]

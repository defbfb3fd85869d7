"""Sizes in bytes, as people write them."""

import re
from fractions import Fraction

from torchtitan_ext.errors import UserError

GIB = 2**30

_PREFIXES = "KMGTP"
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([KMGTP])(I?B|I)?|B)?", re.ASCII)


def parse_size(text: str) -> int:
    """Bytes in `text`. `GB` is 10^9; `GiB` is 2^30, and so is a bare `G`, as in Slurm and Docker."""
    match = _SIZE.fullmatch(" ".join(text.split()).upper())
    if match is None:
        raise UserError(f"{text!r} is not a size. Write a number and a unit, such as 24GiB, 1.5TB or 512MiB.")
    number, prefix, suffix = match.groups()
    unit_bytes = (1000 if suffix == "B" else 1024) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    size_bytes = Fraction(number) * unit_bytes
    if not prefix and size_bytes.denominator != 1:
        raise UserError(f"{text!r} is not a whole number of bytes. Add a unit, as in {number}GiB.")
    return int(size_bytes)


def format_size(size_bytes: float) -> str:
    """The size in the largest binary unit that it fills, such as `22.5 GiB`."""
    if abs(size_bytes) < 1024:
        return f"{size_bytes:.0f} B"
    for power, prefix in enumerate(_PREFIXES, start=1):
        text = f"{size_bytes / 1024**power:.1f} {prefix}iB"
        if round(abs(size_bytes) / 1024**power, 1) < 1024:
            break
    return text

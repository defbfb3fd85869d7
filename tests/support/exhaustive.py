"""For tables that a test loops over in one launch, whose rows cannot take the marker `exhaustive`."""

import os

VARIABLE = "TESTS_EXHAUSTIVE"


def is_exhaustive():
    return os.environ.get(VARIABLE) == "1"


def if_exhaustive(*rows):
    """The rows with --exhaustive, and none without."""
    return list(rows) if is_exhaustive() else []

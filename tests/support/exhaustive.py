"""For tables that a test loops over in one launch, whose rows cannot take the marker `exhaustive`."""

import os

VARIABLE = "TESTS_EXHAUSTIVE"


def is_exhaustive():
    return os.environ.get(VARIABLE) == "1"


def if_exhaustive(*rows):
    """The rows with --exhaustive, and none without."""
    return list(rows) if is_exhaustive() else []


def fewer_steps(count):
    """Settings that shorten a run, except with --exhaustive. The second step shows an update, the third its moments."""
    return {} if is_exhaustive() else {"training.steps": count}

"""When Python's garbage collector may run."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused_gc() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep what is imported here from the collector, which would scan all of torch again at each full collection."""
    with paused_gc():
        yield
        gc.freeze()
    if "triton" in sys.modules:  # at exit, it prints a list of its objects that were not collected
        atexit.register(gc.unfreeze)

"""This process's memory and limits."""

import ctypes
import gc
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

from torchtitan_ext.machine import host


def added_peak_bytes(work):
    """The allocator is trimmed first, or work could hide in memory that the step before it had freed."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = host.peak_resident_bytes()
    work()
    return host.peak_resident_bytes() - before


@contextmanager
def files_limited_to(size_bytes):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)

"""Renders chat templates in a process of their own.

A template is a program, and comes with a downloaded model. Jinja's sandbox keeps it from Python's objects, but only the
kernel can bound its time and memory: one `ljust` or `**` takes any amount of either, and cannot be interrupted.
"""

import atexit
import functools
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from torchtitan_ext.data.chats.templates import USE_ANOTHER, compile_template
from torchtitan_ext.errors import UserError

# What one call may take: a fixed amount, and more for each byte of the template and its messages.
CPU_SECONDS, _CPU_SECONDS_PER_BYTE = 2.0, 5e-6
MEMORY_BYTES, _MEMORY_PER_BYTE = 128 << 20, 64
OUTPUT_CHARS, _OUTPUT_PER_BYTE = 100_000, 20

Variables = Mapping[str, Any]

_lock = threading.Lock()


def render(source: str, calls: Sequence[Variables], advice: str = USE_ANOTHER) -> list[str]:
    """The template's text for each set of variables. With none, the template is only checked.

    `advice` ends the error if the template fails.
    """
    request = pickle.dumps((source, calls, advice))
    with _lock:
        process, connection = _worker(os.getpid())
        try:
            connection.send_bytes(request)
            answer = connection.recv()
        except BaseException as error:
            process.kill()  # its answer must not be taken for that of the next call
            _worker.cache_clear()
            status = process.wait()
            if not isinstance(error, EOFError | OSError):
                raise
            outcome = f"runs for more than {CPU_SECONDS:g} s" if status == -signal.SIGPROF else "crashes its renderer"
            answer = f"the chat template {outcome}. {advice}"
    if isinstance(answer, str):
        raise UserError(answer)
    return answer


@functools.cache  # by process, so that a forked one starts its own
def _worker(process_id: int) -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
        )
    atexit.register(process.wait)
    atexit.register(process.kill)  # the last to be registered runs first
    return process, ours


def _serve(connection: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # the parent decides, and may want to save first
        signal.signal(number, signal.SIG_IGN)
    compiled = functools.lru_cache(maxsize=8)(compile_template)
    most_bytes = resource.getrlimit(resource.RLIMIT_AS)[1]
    while True:
        request = connection.recv_bytes()
        with suppress(ValueError):  # the system allows less, or has no such limit
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES + _MEMORY_PER_BYTE * len(request), most_bytes))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS + _CPU_SECONDS_PER_BYTE * len(request))  # SIGPROF kills
        advice = USE_ANOTHER  # if even the request does not fit in memory
        try:
            source, calls, advice = pickle.loads(request)
            answer: list[str] | str = list(map(compiled(source).render, calls))
            if max(map(len, answer), default=0) > OUTPUT_CHARS + _OUTPUT_PER_BYTE * len(request):
                raise MemoryError
        except Exception as error:  # a template can fail in any way
            answer = _explanation(error, advice)
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
        connection.send(answer)


def _explanation(error: Exception, advice: str) -> str:
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError):
        return f"the chat template makes far more text than it is given. {advice}"
    if isinstance(error, RecursionError | SyntaxError):  # Python's, about the code that Jinja made
        return f"the chat template is nested too deeply. {advice}"
    return f"the chat template refuses this conversation ({str(error)[:300]}). {advice}"


if __name__ == "__main__":
    with suppress(EOFError, OSError):  # the parent has ended
        _serve(Connection(int(sys.argv[1])))

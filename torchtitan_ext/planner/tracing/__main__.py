"""Answers each job that arrives with its timeline or its inventory, until the planner closes it or dies."""

import logging
import os
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.collector import lasting_imports


def serve(connection: Connection) -> None:
    with lasting_imports():
        from torchtitan_ext.planner.tracing.dry_run import DryRun

    logging.disable()
    dry_run = DryRun()
    while True:
        question, job = connection.recv()
        try:
            connection.send(getattr(dry_run, question)(job))
        except UserError as error:
            connection.send(error)
        except Exception:
            connection.send(RuntimeError(f"The trace failed.\n{traceback.format_exc()}"))


if __name__ == "__main__":
    descriptor, niceness = map(int, sys.argv[1:])
    os.nice(niceness)
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        serve(Connection(descriptor))

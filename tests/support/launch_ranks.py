"""`python -m tests.support.launch_ranks NAME COUNT` launches ranks that run the function NAME in place of training."""

import ctypes
import json
import logging
import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import psutil

from torchtitan_ext.errors import UserError
from torchtitan_ext.launch.environment import is_rank
from torchtitan_ext.launch.launcher import launch
from torchtitan_ext.launch.logs import start_logging
from torchtitan_ext.launch.worker import run_rank

RANK = int(os.environ.get("RANK", -1))
logger = logging.getLogger("torchtitan_ext.test")


def join_group():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    return dist


def describe(stop_requested):
    dist = join_group()
    logger.info(f"this is rank {RANK}")
    listening = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    facts = {"listening": listening, "allocator": os.environ.get("PYTORCH_ALLOC_CONF")}
    Path(f"rank{RANK}.json").write_text(json.dumps(facts))
    dist.barrier()
    dist.destroy_process_group()


def save_when_allowed(stop_requested):
    """Has a helper process, as a compiler or an asynchronous save would be, and a save that takes its time."""
    helper = subprocess.Popen(["sleep", "600"])
    logger.info("ready")
    while not stop_requested():
        time.sleep(0.05)
    logger.info("saving")
    while not Path("allowed").exists():
        time.sleep(0.05)
    assert helper.poll() is None
    Path(f"saved{RANK}").touch()


def fail_after_the_others_noticed(stop_requested):
    dist = join_group()
    if RANK == 1:
        dist.destroy_process_group()
        while not Path("noticed").exists():
            time.sleep(0.05)
        time.sleep(0.3)
        raise ValueError("the real cause")
    try:
        dist.barrier()
    finally:
        Path("noticed").touch()


def hang_on_one_rank(stop_requested):
    dist = join_group()
    if RANK == 1:
        time.sleep(600)
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    dist.barrier()


def segfault_while_the_others_hang(stop_requested):
    if RANK == 1:
        print("last words")
        ctypes.string_at(0)
    time.sleep(600)


def refuse_while_the_others_hang(stop_requested):
    if RANK == 1:
        raise UserError("mend this")
    time.sleep(600)


if __name__ == "__main__":
    if is_rank():
        run_rank(globals()[sys.argv[1]])
    else:
        start_logging()
        try:
            launch([sys.executable, "-m", "tests.support.launch_ranks", sys.argv[1]], int(sys.argv[2]))
        except UserError as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            sys.exit(130)

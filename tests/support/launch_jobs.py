"""Runs a command in the background as a user's shell would, and checks that it leaves no process behind."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support import REPOSITORY

PATIENCE_SECONDS = 240
LAUNCHER_SETTINGS = ("LOG_RANK", "NGPU", "CONFIG_FILE", "OMP_NUM_THREADS", "PYTORCH_ALLOC_CONF")


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Job:
    def __init__(self, command, folder, log="log", stdout=None, **variables):
        environment = {name: value for name, value in os.environ.items() if name not in LAUNCHER_SETTINGS}
        environment.pop("PYTORCH_CUDA_ALLOC_CONF", None)
        environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment["PYTHONPATH"] = str(REPOSITORY)
        self._log = folder / log
        self.descendants = set()
        with self._log.open("wb") as file:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment | variables, stdout=stdout or file, stderr=file, process_group=0
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._has_ended()
        for process in (self.process, *self.descendants):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text, times=1):
        wait_until(lambda: self._has_ended() or self.output.count(text) >= times)
        assert self.output.count(text) >= times, self.output

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self):
        """Wait for the job and all that it started to end, and return its exit status."""
        wait_until(self._has_ended)
        wait_until(lambda: not any(map(is_alive, self.descendants)))
        return self.process.returncode

    def _has_ended(self):
        if self.process.poll() is not None:
            return True
        with suppress(psutil.NoSuchProcess):
            self.descendants.update(psutil.Process(self.process.pid).children(recursive=True))
        return False


def run_on_two_nodes(folder, module, *arguments):
    """The exit statuses and the joint output of two torchrun agents with one rank each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    rendezvous = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    command = [*torchrun, *rendezvous, "-m", module, *arguments]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with ExitStack() as stack:
        nodes = [stack.enter_context(Job(command, folder, log=f"node{node}", **loopback)) for node in range(2)]
        return [node.finish() for node in nodes], "".join(node.output for node in nodes)

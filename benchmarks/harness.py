"""What the benchmarks that train have in common: one rank, in a process of its own so that peaks do not mix."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil
import torch

from torchtitan_ext.config.load import config_from_values
from torchtitan_ext.extensions import BUILT_IN
from torchtitan_ext.launch.training import PlannedTrainer
from torchtitan_ext.machine.device import synchronize, take_memory_peaks
from torchtitan_ext.machine.host import peak_resident_bytes
from torchtitan_ext.training.run import open_run

T = TypeVar("T")

TIMED_STEPS = 2


def in_new_process(function: Callable[..., T], *args: Any, timeout_seconds: float | None = None) -> T:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torchtitan_ext.training.trainer", "torch._dynamo"])
    # What a library prints goes to standard error, away from the results.
    with ProcessPoolExecutor(1, context, initializer=os.dup2, initargs=(2, 1)) as pool:
        worker = psutil.Process(pool.submit(os.getpid).result())
        try:
            return pool.submit(function, *args).result(timeout_seconds)
        except TimeoutError:
            for process in (*worker.children(recursive=True), worker):
                process.kill()
            raise TimeoutError(f"stopped after {timeout_seconds:.0f} s") from None


@contextmanager
def trainer_for(values: dict[str, Any]) -> Iterator[PlannedTrainer]:
    with tempfile.TemporaryDirectory() as folder:
        config = config_from_values({"job.dump_folder": folder} | values, BUILT_IN)
        with open_run(config) as run:
            yield PlannedTrainer(run)


@dataclass(frozen=True)
class Measurement:
    step_seconds: float
    device_peak_bytes: int
    host_peak_bytes: int


def time_steps(step: Callable[[], object], steps: int, device: torch.device, warm_up_steps: int = 1) -> Measurement:
    """An update that runs in the background is paid for by the step that follows it.

    The update during backward has its first guess in the second step, and its first correction in the third.
    """
    for _ in range(warm_up_steps):
        step()
    synchronize(device)
    started = time.perf_counter()
    for _ in range(steps):
        step()
    synchronize(device)
    seconds = (time.perf_counter() - started) / steps
    return Measurement(seconds, take_memory_peaks(device).allocated_bytes, peak_resident_bytes())

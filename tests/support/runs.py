"""Whole runs that save, and what they leave in their dump folder."""

import itertools
import json
from contextlib import suppress

from benchmarks.kill_and_resume import stored_tensors
from tests.support.training import tiny_config
from torchtitan_ext.checkpoint.folder import newest_checkpoint
from torchtitan_ext.launch.training import train

STEPS = 6
RUN = {
    "model.n_layers": 2,
    "training.steps": STEPS,
    "training.global_batch_size": 12,
    "training.local_batch_size": 2,
    "metrics.log_freq": 1,
    "checkpoint.enable": True,
}
LORA = {"lora.enable": True, "lora.dropout": 0.2}


class Crash(Exception):
    pass


def run(folder, values, stop_after=None, crash_after=None):
    """Inside `on_ranks`. Both counts are of the steps that this call completes."""
    calls = itertools.count(1)

    def stop_requested():
        if (call := next(calls)) - 1 == crash_after:
            raise Crash
        return call == stop_after

    with suppress(Crash):
        train(tiny_config(RUN | {"job.dump_folder": str(folder)} | values), stop_requested)


def logged(folder, name):
    return [json.loads(line)[name] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def final_state(folder):
    return stored_tensors(newest_checkpoint(folder, STEPS))

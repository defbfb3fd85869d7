"""The work of one step, counted on the simulated device."""

from collections import Counter

from tests import simdevice
from tests.support.ranks import on_ranks
from tests.support.settings import accumulating
from tests.support.training import tiny_trainer


def _kernels_of_a_step(runs):
    results = []
    for values in runs:
        with tiny_trainer(values) as trainer:
            trainer.step()
            simdevice.reset_counters()
            with simdevice.event_log() as log:
                trainer.step()
            names = Counter(entry.name.partition("::")[2] for entry in log if entry.kind == "kernel")
            results.append((names, simdevice.counters()))
    return results


def kernels_of_a_step(*runs):
    """For each run, how often each kernel ran in its second step, and the counters of that step."""
    return on_ranks(1, _kernels_of_a_step, [accumulating(1) | values for values in runs], device="sim")[0]

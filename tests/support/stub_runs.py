"""Runs on the stub driver, where shapes, checks and allocations are real and values are not."""

import contextlib
import gc
import json
import logging
import mmap
from concurrent.futures import Future
from dataclasses import dataclass
from unittest.mock import patch

import torch

from tests import stubcuda
from tests.support.ranks import on_ranks
from tests.support.training import tiny_trainer
from torchtitan_ext.kernels.twins import TWINS, uses_twin
from torchtitan_ext.machine.resources import Resources, using_resources
from torchtitan_ext.machine.threads import PriorityThreads
from torchtitan_ext.training.build import Built
from torchtitan_ext.training.selfcheck import choice

ALLOCATOR = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}  # as the launcher sets it


def on_cards(card, function, *args, ranks=1, **environment):
    """The result of `function(*args)` on the first of `ranks` ranks, each of which has such a card."""
    environment |= stubcuda.CARDS[card].environment() | ALLOCATOR | {"STUB_CUDA_COUNT": str(ranks)}
    return on_ranks(ranks, function, *args, device="cuda", environment=environment)[0]


@dataclass
class Observed:
    last_step: stubcuda.Counters
    twins: set
    notices: list
    allocated_bytes: int  # the peaks of the whole run
    reserved_bytes: int
    unawaited_collectives: int


def observe(values, failed_twins=None):
    """Inside `on_cards`: two steps, with whatever validation and saving the config asks for.

    If `failed_twins` are given, they take the place of the check at the start.
    """
    torch.compiler.reset()
    faults = dict.fromkeys(failed_twins or (), "planted")
    notices, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: notices.append(record.getMessage())
    with (
        patch.object(logging.getLogger("torchtitan_ext"), "handlers", [handler]),
        contextlib.nullcontext() if failed_twins is None else patch.object(choice, "find_faults", lambda *_: faults),
        tiny_trainer(values) as trainer,
    ):
        for _ in range(2):
            stubcuda.reset_counters()
            trainer.step()
            last_step = stubcuda.counters()
            if trainer.run.held_out is not None:
                trainer.validate()
        trainer.save()
        twins = {twin for twin in TWINS if uses_twin(twin, trainer.world.device)}
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return Observed(last_step, twins, notices, *peaks, torch._C._distributed_c10d._get_work_registry_size())


def observe_each(cases):
    """Inside `on_cards`. Only the first case checks the twins, and the others go by what it found."""
    observed, failed_twins = {}, None
    for name, values in cases.items():
        try:
            observed[name] = observe(values, failed_twins)
        except Exception as error:
            error.add_note(f"In the case {name!r}")
            raise
        failed_twins = choice.twins_that_failed() if failed_twins is None else failed_twins
    return observed


def observe_at_real_size(values, failed_twins=()):
    """The same in a second or two, by leaving out the host's work on values, which takes no memory of the device."""
    gc.disable()  # as the training loop does
    with using_resources(_UntouchedHost()), patch.object(Built, "_fill"):
        return observe(values, failed_twins)


class _UntouchedHost(Resources):
    def pages(self, size_bytes):
        return torch.frombuffer(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)

    def threads(self, count, name, device):
        return _IdleThreads(0, name, device)


class _IdleThreads(PriorityThreads):
    def submit(self, work, priority=0, after=None):
        done = Future()
        done.set_result(None)
        return done


def write_examples(path, completion_lengths):
    """For the byte tokenizer, in which a letter is a token."""
    rows = ({"prompt": "Say a. ", "completion": "a" * length} for length in completion_lengths)
    path.write_text("\n".join(map(json.dumps, rows)))
    return {"training.dataset": "sft", "training.dataset_path": str(path)}


def write_pairs(path, count, length):
    rows = ({"prompt": f"Say {number}. ", "chosen": "a" * length, "rejected": "b" * length} for number in range(count))
    path.write_text("\n".join(map(json.dumps, rows)))
    return {"training.dataset": "preference", "training.dataset_path": str(path)}

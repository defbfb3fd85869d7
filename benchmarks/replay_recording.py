"""Records what the trainer's own steps ask of the card, the host's threads and the disk, and what waits for what.

It is `plan`'s trace, with streams, events and threads that take notes.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

import torch
from replay_clock import Command
from step_traffic import MATMULS, Counting, device_bytes

from torchtitan_ext.engine.fast.host_update import HostUpdate
from torchtitan_ext.engine.fast.prepared_file import PreparedFile
from torchtitan_ext.engine.fast.unit_state import UnitState
from torchtitan_ext.machine.threads import PriorityThreads
from torchtitan_ext.planner.memory.timeline import Job
from torchtitan_ext.planner.speed.demands import PADDED_ROWS
from torchtitan_ext.planner.speed.step_time import EARLY_UPDATE_COST
from torchtitan_ext.planner.tracing.dry_run import DryRun
from torchtitan_ext.planner.tracing.internals import DEVICE_TYPE, TracedTensor
from torchtitan_ext.planner.tracing.stand_ins import PlannedResources

ATTENTION_BACKWARD_COST = 2.5  # five matmuls for forward's two
THINNEST_TILE = 16  # that the tensor cores take


class Lane:
    """A stream or a thread: each of its commands follows the one before."""

    def __init__(self, *_: object, **__: object) -> None:
        self.last: Command | None = None
        self.priority = 0

    def add(self, *after: Command | None, **fields: Any) -> Command:
        self.last = Command([each for each in (self.last, *after) if each], priority=self.priority, **fields)
        _tape.commands.append(self.last)
        return self.last


class Stream(Lane):
    def launch(self, server: str, size: float, flops: float = 0) -> None:
        self.add(_tape.thread.add(server="launches", size=1), server=server, size=size, flops=flops)

    def wait_event(self, event: "Event") -> None:
        self.add(event.mark)

    def wait_stream(self, other: "Stream") -> None:
        self.add(other.last)

    def record_event(self) -> "Event":
        (event := Event()).record(self)
        return event

    def synchronize(self) -> None:
        _tape.thread.add(self.last)


class Event:
    mark: Command | None = None

    def record(self, stream: Stream | None = None) -> None:
        self.mark = (stream or _tape.stream).last

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        _tape.thread.add(self.mark)


@dataclass
class Tape:
    commands: list[Command] = field(default_factory=list)
    step_ends: list[Command] = field(default_factory=list)  # where the host has read a step's loss
    thread: Lane = field(default_factory=Lane)  # the current ones
    stream: Stream = field(default_factory=Stream)
    spares_freed: dict[Command, Command] = field(default_factory=dict)  # by the first pass that reads each
    spares_taken: int = 0


_tape = Tape()


@contextmanager
def _current(name: str, lane: Lane) -> Iterator[None]:
    before = getattr(_tape, name)
    setattr(_tape, name, lane)
    try:
        yield
    finally:
        setattr(_tape, name, before)


class _Task(Future):
    last: Command

    def result(self, timeout: float | None = None) -> None:
        _tape.thread.add(self.last)


class _Threads(PriorityThreads):
    def submit(self, work: Callable[[], object], priority: int = 0, after: Any = None) -> _Task:
        lane, task = Lane(), _Task()
        lane.priority = priority
        lane.add(_tape.thread.last, after and after.last)
        with _current("thread", lane):
            work()
        task.last = lane.last
        task.set_result(None)
        return task


class _Resources(PlannedResources):
    def threads(self, count: int, name: str, device: torch.device) -> PriorityThreads:
        return _Threads(0, name, device)


class _Recording(Counting):
    def count_launch(self, func: Any, args: Any, results: Any) -> None:
        name = func.overloadpacket.__name__
        if func.namespace == "c10d":
            ranks = torch.distributed.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
            passes, whole_bytes = 2 if "allreduce" in name else 1, max(map(device_bytes, args))
            _tape.stream.launch("collectives", passes * whole_bytes * (1 - 1 / ranks.size()))
        elif crossing := self.bus_bytes(name, args, results):
            _tape.stream.launch("downloads" if results.is_cpu else "uploads", crossing)
        else:
            _tape.stream.launch("kernels", self.moved_bytes(func, args, results), _flops(name, args))


def _flops(name: str, args: Any) -> float:
    if name == "grouped_matmul":
        x, stack, bounds, inputs, *_, low_rank, _ = args
        experts = len(bounds) - 1
        outputs, rank = len(stack) // experts, 0 if low_rank is None else max(THINNEST_TILE, low_rank.shape[1])
        products = max(THINNEST_TILE, outputs) * max(THINNEST_TILE, inputs) + rank * max(outputs, inputs)
        return 2 * (len(x) + PADDED_ROWS * experts) * products
    if name == "add_grouped_product":
        _, grad, x, *_ = args
        return 2 * len(x) * max(THINNEST_TILE, grad.shape[1]) * max(THINNEST_TILE, x.shape[1])
    if "delta_rule" in name:  # a chunk's products with the state, and within itself
        return (
            2
            * args[2].numel()
            * (3 * args[1].shape[-1] + 5 * 64)
            * (ATTENTION_BACKWARD_COST if "backward" in name else 1)
        )
    if name in MATMULS:
        a, b = args[:2] if name == "mm" else args[1:3]
        return 2 * a.numel() * b.shape[-1]
    if "attention" not in name:
        return 0
    is_backward, is_varlen = "backward" in name, "varlen" in name
    tokens = args[0].shape[1 if is_varlen else 2]
    window = min(tokens, (is_varlen and args[-2]) or tokens)
    return 4 * args[0].numel() * (window - window**2 / (2 * tokens)) * (ATTENTION_BACKWARD_COST if is_backward else 1)


def _update(state: UnitState, chunk: slice, cost: float) -> None:
    _tape.thread.add(server="update", size=cost * (chunk.stop - chunk.start))
    state.device_copy_is_stale = True


def _take_spare(update: HostUpdate, take: Any = HostUpdate._take_spare) -> torch.Tensor:
    """Which gradient is read to its end first depends on the clock, so this waits for any."""
    for _, passes in update._being_read:
        if passes[0].last not in _tape.spares_freed:
            _tape.spares_freed[passes[0].last] = Lane().add(*(task.last for task in passes))
    if not update.spares:
        _tape.spares_taken += 1
        _tape.thread.add(among=list(_tape.spares_freed.values()), enough=_tape.spares_taken)
    return take(update)


def _read_from_device(tensor: TracedTensor, read: Any = TracedTensor.tolist) -> Any:
    if not tensor.is_cpu:
        _tape.stream.synchronize()
        _tape.step_ends.append(_tape.thread.last)
    return read(tensor)


class Recorder:
    """There can be one in a process."""

    def __init__(self) -> None:
        self._dry_run = DryRun(_Recording, _Resources)
        streams = {"current_stream": lambda *_: _tape.stream, "stream": lambda stream: _current("stream", stream)}
        vars(torch.get_device_module(DEVICE_TYPE)).update(streams, Stream=Stream, Event=Event)

    def record(self, job: Job, steps: int) -> Tape:
        global _tape
        _tape = Tape()
        stand_ins = [
            (UnitState, "update", lambda state, chunk, step: _update(state, chunk, 1)),
            (UnitState, "update_early", lambda state, *rest: _update(state, rest[-1], EARLY_UPDATE_COST)),
            (PreparedFile, "read", lambda file, chunk, offset: _tape.thread.add(server="disk", size=chunk.nbytes)),
            (HostUpdate, "_take_spare", _take_spare),
            (TracedTensor, "tolist", _read_from_device),
        ]
        with ExitStack() as patches:
            for stand_in in stand_ins:
                patches.enter_context(patch.object(*stand_in))
            self._dry_run.trace(job, steps)
        assert len(_tape.step_ends) == steps
        return _tape

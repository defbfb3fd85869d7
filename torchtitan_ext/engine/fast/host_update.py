"""The update of the units whose state is on the host, on threads of its own.

Clipping needs the norm of all gradients, so the plain update starts after backward, and hides only behind the next
forward. An *early* unit is instead updated as soon as its gradient lands, with the last step's clip scale as a guess:

- Its weight is then one step ahead, by the guess. Its moments stay one step behind, and its gradient is kept.
- Its next pass, in the next backward, first works out that guess again and replaces it by the step with the true scale.
  So the master weight and the moments follow the plain update, and only the bf16 copy ever saw a guess.
- The next gradient needs a place while the last is kept. It takes a spare buffer, and the last one becomes the spare.
- To *settle* a unit is to make that correction alone. If the step never got a true scale, that takes the guess back.

A third of the parameters is not early. The host would idle through forward, a quarter of the step, and until the first
block's gradient lands, and the plain pass is the cheaper one. That third is the model's ends, and blocks spread evenly.
Which units are early, and each guess, never depend on timing.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.engine.fast.depths import SPARE_GRADIENTS
from torchtitan_ext.engine.fast.host_memory import HostMemory
from torchtitan_ext.engine.fast.unit_state import UnitState, chunks
from torchtitan_ext.engine.fast.update_mode import early_units
from torchtitan_ext.machine.resources import resources
from torchtitan_ext.machine.threads import sleep_until
from torchtitan_ext.optim.adam import AdamStep, EarlyPass

# A guess is corrected at once if it is off by more than this factor, or if the rate times the factor's log is above
# this. The bf16 copy strays by about a tenth of that product, and bf16 rounds a typical weight by some 2e-5.
_FAR_OFF_FACTOR, _FAR_OFF_MOVEMENT = 2.0, 1e-4


@dataclass
class _Ahead:
    """A step that a unit's weight has taken by a guess."""

    guessed: AdamStep
    gradient: Tensor
    true: AdamStep | None = None  # once the norm is known


class HostUpdate:
    def __init__(
        self,
        states: Sequence[UnitState],
        threads: int,
        is_early: bool,
        device: torch.device,
        host_memory: HostMemory,
        choose_early: Callable[[Sequence[tuple[int | None, int]]], list[int]] = early_units,
    ) -> None:
        """`states` are in forward order, which is the order of urgency."""
        self.waited_seconds = 0.0
        self._urgency = {state: index for index, state in enumerate(states)}
        layers = choose_early([(state.unit.layer, state.unit.trained_numel) for state in states]) if is_early else []
        # Shards of equally large blocks may still differ in their padding, and a spare buffer must fit exactly.
        numel = max((state.numel for state in states if state.unit.layer is not None), default=0)
        self.early = [state for state in states if state.unit.layer in layers and state.numel == numel]
        self.spares: list[Tensor] = []
        if is_early and (blocks := [state.gradient for state in states if state.unit.layer is not None]):
            largest = max(blocks, key=len)
            self.spares = [host_memory.zeros(len(largest), largest.dtype) for _ in range(SPARE_GRADIENTS)]
        self.threads = resources().threads(threads, "host-update", device)
        self._watcher = resources().threads(int(is_early), "await-gradients", device)
        self._queued: dict[UnitState, list[Future[Any]]] = {}  # the last pass over each chunk
        self._being_read: list[tuple[Tensor, list[Future[Any]]]] = []  # gradients that will then be spares
        self._ahead: dict[UnitState, _Ahead] = {}
        self._guess: AdamStep | None = None
        self._last_scale: float | None = None

    def begin_step(self, step: AdamStep, may_guess: bool) -> None:
        self.abandon_step()
        if may_guess and self.early and self._last_scale is not None:
            self._guess = replace(step, gradient_scale=self._last_scale)

    def make_room(self, state: UnitState) -> None:
        """Call it before a gradient is copied into `state.gradient`, where an early unit still keeps its last one."""
        if (ahead := self._ahead.get(state)) is None:
            return
        if self._guess is None or ahead.true is None:
            self._settle(state)
            self.await_unit(state)
        else:
            state.gradient = self._take_spare()

    def on_its_way(self, state: UnitState, landed: torch.Event) -> None:
        """Call it once that copy has been issued. An early unit is then updated as soon as it has `landed`."""
        if self._guess is None or state not in self.early:
            return
        self.await_unit(state)
        last, self._ahead[state] = self._ahead.get(state), _Ahead(self._guess, state.gradient)
        early_pass = EarlyPass(last.guessed, last.true, self._guess) if last else EarlyPass(None, None, self._guess)
        update = partial(state.update_early, early_pass, last.gradient if last else state.gradient, state.gradient)
        self._queue(state, update, after=self._watcher.submit(partial(sleep_until, landed)))
        if last is not None:
            self._being_read.append((last.gradient, self._queued[state]))

    def finish_step(self, step: AdamStep) -> None:
        """Queue the rest of the update, and return at once. All gradients have landed; `step` has the true scale."""
        is_far_off = self._guess is not None and _is_far_off(self._guess, step)
        self._guess, self._last_scale = None, step.gradient_scale
        for state in self._urgency:
            if (ahead := self._ahead.get(state)) is not None and ahead.true is None:
                ahead.true = step
                if is_far_off:
                    self._settle(state)
            else:
                self._settle(state)
                self._queue(state, partial(_update_plainly, state, step))

    def abandon_step(self) -> None:
        self._guess = None
        for state in [state for state, ahead in self._ahead.items() if ahead.true is None]:
            self._settle(state)

    def settle(self) -> None:
        """Return when the state is what the plain update would have made it."""
        self._guess = None
        for state in list(self._ahead):
            self._settle(state)
        self.await_all()

    def await_all(self) -> None:
        for state in list(self._queued):
            self.await_unit(state)

    def await_unit(self, state: UnitState) -> None:
        with self._waiting():
            for future in self._queued.get(state, ()):
                future.result()  # after a failure it stays listed, so that the half-updated unit can never be saved
        self._queued.pop(state, None)

    def close(self) -> None:
        self._watcher.close()
        self.threads.close()

    def _settle(self, state: UnitState) -> None:
        if (ahead := self._ahead.pop(state, None)) is not None:
            correction = EarlyPass(ahead.guessed, ahead.true, None)
            self._queue(state, partial(state.update_early, correction, ahead.gradient, ahead.gradient))

    def _queue(self, state: UnitState, update: Callable[[slice], None], after: Future[Any] | None = None) -> None:
        parts = list(chunks(state.numel))
        earlier = self._queued.get(state, [after] * len(parts))
        self._queued[state] = [
            self.threads.submit(partial(update, part), self._urgency[state], before)
            for part, before in zip(parts, earlier, strict=True)
        ]

    def _take_spare(self) -> Tensor:
        """A free buffer for a gradient. If the host is the slower, this is where backward waits for it."""
        with self._waiting():
            while not self.spares:
                unfinished = [[future for future in passes if not future.done()] for _, passes in self._being_read]
                if all(unfinished):
                    wait([future for passes in unfinished for future in passes], return_when=FIRST_COMPLETED)
                else:
                    self.spares.append(self._being_read.pop(unfinished.index([]))[0])
        return self.spares.pop()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.waited_seconds += time.perf_counter() - started


def _update_plainly(state: UnitState, step: AdamStep, chunk: slice) -> None:
    state.update(chunk, step)


def _is_far_off(guessed: AdamStep, true: AdamStep) -> bool:
    if not (guessed.gradient_scale and true.gradient_scale and guessed.lr == true.lr):
        return True
    distance = abs(math.log(true.gradient_scale / guessed.gradient_scale))
    return distance > math.log(_FAR_OFF_FACTOR) or true.highest_lr * distance > _FAR_OFF_MOVEMENT

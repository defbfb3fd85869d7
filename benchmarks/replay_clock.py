"""A clock for recorded work. It knows of queues and of what waits for what, and nothing of training."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import count


@dataclass(eq=False, slots=True)
class Command:
    """It is ready when all of `after` have ended, and `enough` of `among`."""

    after: Sequence["Command"] = ()
    server: str | None = None  # which does one thing at a time, and never interrupts it
    size: float = 0  # in the server's own unit, such as bytes
    flops: float = 0
    priority: int = 0  # the lowest is served first, and among equals whichever was ready first
    among: Sequence["Command"] = ()
    enough: int = 0


def end_times(
    commands: Sequence[Command], seconds_of: Callable[[Command], float], without_queue: Collection[str] = ()
) -> dict[Command, float]:
    """The servers `without_queue` begin each command as soon as it is ready, and give it their whole speed."""
    followers, voters = defaultdict(list), defaultdict(list)
    for command in commands:
        for earlier in command.after:
            followers[earlier].append(command)
        for earlier in command.among:
            voters[earlier].append(command)
    missing = {command: len(command.after) + command.enough for command in commands}
    votes_missing = {command: command.enough for command in commands if command.enough}
    running: list[tuple[float, int, Command]] = []
    queues: dict[str | None, list[tuple[int, int, Command]]] = defaultdict(list)
    busy, ends, numbers = set(), {}, count()

    def begin(command: Command, now: float) -> None:
        heapq.heappush(running, (now + seconds_of(command), next(numbers), command))

    def arrive(command: Command, now: float) -> None:
        if command.server in busy:
            heapq.heappush(queues[command.server], (command.priority, next(numbers), command))
            return
        if command.server is not None and command.server not in without_queue:
            busy.add(command.server)
        begin(command, now)

    for command in [command for command in commands if not missing[command]]:
        arrive(command, 0)
    while running:
        now, _, ended = heapq.heappop(running)
        ends[ended] = now
        if queues[ended.server]:
            begin(heapq.heappop(queues[ended.server])[2], now)
        else:
            busy.discard(ended.server)
        counted = [command for command in voters.pop(ended, ()) if votes_missing[command]]
        for command in counted:
            votes_missing[command] -= 1
        for command in (*followers.pop(ended, ()), *counted):
            missing[command] -= 1
            if not missing[command]:
                arrive(command, now)
    assert len(ends) == len(commands), "some commands wait for each other"
    return ends

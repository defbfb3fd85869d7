"""Runs file operations across ranks, so that an error on one rank is raised on all."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from torchtitan_ext.errors import UserError

T = TypeVar("T")


class Ranks:
    """A gloo group apart from training's: a save may run beside a step, and a slow disk may take hours."""

    def __init__(self) -> None:
        self.group: Any = dist.new_group(backend="gloo", timeout=timedelta(hours=6))

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, *_: object) -> None:
        dist.destroy_process_group(self.group)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value, group=self.group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. A `UserError` or `OSError` on any rank is raised on all."""
        result: T | Exception
        try:
            result = work()
        except UserError as error:
            result = UserError(str(error))  # a subclass may not survive pickling
        except OSError as error:
            result = error
        results: list[Any] = self.gather(result)
        for outcome in results:
            if isinstance(outcome, Exception):
                raise outcome
        return results

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone. Every rank gets its result or its error."""
        results: list[Any] = self.each(work if dist.get_rank() == 0 else lambda: None)
        return results[0]

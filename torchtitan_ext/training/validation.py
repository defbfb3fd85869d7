"""The loss on held-out data."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from torchtitan_ext.data.batch import Batch
from torchtitan_ext.distributed.world import World
from torchtitan_ext.training.executor import Executor


def held_out_figures(executor: Executor, batches: Iterable[Batch], world: World) -> dict[str, float]:
    """The mean loss and the objective's figures, over all of the data and over each part of a mix."""
    names, terms = ["val_loss", *(f"val_{name}" for name in executor.objective.figures)], Counter[str]()
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(len(names), dtype=torch.float64, device=world.device))
    for batch in batches:
        own = torch.stack(executor.with_figures(executor.summed_loss(batch)))
        for part in ("", f"/{batch.source}") if batch.source else ("",):
            sums[part] += own
            terms[part] += executor.objective.terms(batch)[1]
    shares = {
        name + part: total / world.layout.tensor / max(1, terms[part])
        for part in terms or [""]
        for name, total in zip(names, sums[part].tolist(), strict=True)
    }
    return {name: sum(by_rank) for name, by_rank in world.gather(**shares).items()}

"""What the planner's objects offered while it knew the built-in extensions by name. Imports no torch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torchtitan_ext.config.options import lever_keys
from torchtitan_ext.extensions import BUILT_IN, ActivationCheckpoint, CPUOffload, LoRA
from torchtitan_ext.planner.fitting.search import Concession
from torchtitan_ext.planner.inventory import Part
from torchtitan_ext.planner.workload import Workload

Blocks = Sequence[int | None]


def _options(kind: type, work: Workload) -> Any:
    return next(options for options in work.config.extensions if isinstance(options, kind))


offload, lora, recompute = (partial(_options, kind) for kind in (CPUOffload, LoRA, ActivationCheckpoint))


def block(work: Workload) -> Part:
    return work.inventory.first_blocks[1]


def block_parameters(work: Workload) -> int:
    return work.inventory.matrix_numel // work.model.n_layers


def concession_values(concession: Concession) -> dict[str, Any]:
    keys = lever_keys(BUILT_IN)
    return {keys.get(name, name): value for name, value in concession.choices.items()}

"""A spec's parameters, added up as the planner needs them. Imports no torch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from torchtitan_ext.models.spec import ModelSpec, ParameterSpec, block_of, name_in_block


@dataclass(frozen=True)
class Part:
    """Some of the model, before sharding."""

    trained: int = 0  # parameters
    frozen_bytes: float = 0

    @classmethod
    def of(cls, parameters: Iterable[ParameterSpec]) -> Part:
        return sum((cls(each.numel) if each.is_trained else cls(0, each.stored_bytes) for each in parameters), cls())

    def __add__(self, other: Part) -> Part:
        return Part(self.trained + other.trained, self.frozen_bytes + other.frozen_bytes)

    def __sub__(self, other: Part) -> Part:
        return Part(self.trained - other.trained, self.frozen_bytes - other.frozen_bytes)


class Inventory:
    """Made once for all the settings that a search tries on one model."""

    def __init__(self, spec: ModelSpec, is_read_back: bool = False, placements: Sequence[str] | None = None) -> None:
        """`placements` tell the blocks apart, if an outside extension says where each is held."""
        self.spec, self.is_read_back = spec, is_read_back
        self.first_blocks = list(accumulate(map(Part.of, spec.blocks), initial=Part()))  # by their number
        self.ends = Part.of(each for each in spec.parameters.values() if each.block is None)
        self.whole = self.first_blocks[-1] + self.ends

        # Every weight of a block that a token is multiplied by, which may be a stack of matrices.
        matrices = [each for block in spec.blocks for each in block if each.is_block_matrix or len(each.shape) > 2]
        mlp = [each for each in matrices if each.role == "mlp"]
        self.matrix_numel, self.mlp_numel = sum(each.numel for each in matrices), sum(each.numel for each in mlp)
        self.trained_matrix_numel = sum(each.numel for each in matrices if each.is_trained)
        self.has_nf4 = any(each.storage == "nf4" for each in matrices)
        self.trains_every_mlp = all(each.is_trained or each.module in spec.adapters for each in mlp)

        rewritten = defaultdict(list)
        for module in spec.rewrites:
            rewritten[block_of(module)].append(name_in_block(module))
        kinds: dict[object, int] = {}
        self.block_kinds = []  # blocks of one kind take the same memory
        for layer, block in enumerate(spec.blocks):
            parameters = tuple((name_in_block(each.name), each.shape, each.is_trained, each.storage) for each in block)
            form = parameters, tuple(rewritten[layer]), placements and placements[layer]
            self.block_kinds.append(kinds.setdefault(form, len(kinds)))

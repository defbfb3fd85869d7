"""`optimizer.state`, whose values are in the engine. A loop may read, replace or clear it, as AdamW's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torchtitan_ext.any_model.calls import is_in_place, name_of, tensors_in
from torchtitan_ext.any_model.internals import without_subclass_functions
from torchtitan_ext.any_model.parameters import StandIn
from torchtitan_ext.any_model.stored import StoredParameter
from torchtitan_ext.any_model.weights import own_part
from torchtitan_ext.distributed.shard import Shard
from torchtitan_ext.errors import UserError
from torchtitan_ext.optim.state import FIELDS, Field

_KEYS = ("step", *FIELDS)


class States(dict[Tensor, Any]):
    """Like torch's `defaultdict`, but any tensor that stands for a parameter finds its entry."""

    def __missing__(self, key: Tensor) -> Any:
        return self.setdefault(key.stored.sharded if isinstance(key, StandIn) else key, {})


class ParameterState(MutableMapping[str, Tensor]):
    """One parameter's entry. Its tensors are read from the engine when they are asked for."""

    def __init__(self, stored: StoredParameter, steps: int) -> None:
        self._stored, self.steps = stored, steps

    def as_saved(self) -> dict[str, Tensor]:
        return {key: self._read(key) for key in _KEYS}

    def __getitem__(self, key: str) -> Tensor:
        values = self._read(key)
        if key == "step" or not self._stored.has_view_of(cast(Field, key)):
            values.__class__ = _DistributedCopy if isinstance(values, DTensor) else _Copy
        return values

    def __setitem__(self, key: str, value: Tensor) -> None:
        if key == "step":
            self.steps = int(value)
        elif key in FIELDS and (part := own_part(value, self._stored.shard)) is not None:
            self._stored.write_state(key, part)
        else:
            raise UserError(f"The state of {self._stored.shard.name} takes only {', '.join(_KEYS)}, in their shapes.")

    def __delitem__(self, key: str) -> None:
        raise UserError("An offloaded parameter's state is reset as a whole: del optimizer.state[parameter].")

    def __iter__(self) -> Iterator[str]:
        return iter(_KEYS)

    def __len__(self) -> int:
        return len(_KEYS)

    def _read(self, key: str) -> Tensor:
        if key not in _KEYS:
            raise KeyError(key)
        return torch.tensor(float(self.steps)) if key == "step" else self._stored.read_state(cast(Field, key))


class _Copy(Tensor):
    """Values that the engine keeps in another form, so that an edit would be lost."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_in_place(name_of(function)) and any(isinstance(each, _Copy) for each in tensors_in(args[:1])):
            raise UserError(
                "This part of an offloaded optimizer's state is a copy, and cannot be changed in place. Assign it: "
                "optimizer.state[parameter][key] = values."
            )
        with without_subclass_functions():
            return function(*args, **kwargs or {})

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


class _DistributedCopy(_Copy, DTensor):
    __slots__ = ()


def own_parts(entry: Mapping[str, Tensor], shard: Shard) -> dict[Field, Tensor]:
    """This rank's parts of one parameter's saved state, in the order to write them in."""
    if not entry:
        return dict.fromkeys(FIELDS[1:], torch.zeros(()).expand(shard.box.sizes))
    if not {"step", "exp_avg", "exp_avg_sq"} <= entry.keys():
        raise UserError(f"The saved state of {shard.name} is not AdamW's. Start with a fresh optimizer state.")
    parts = {field: own_part(entry[field], shard) for field in FIELDS if field in entry}
    if any(part is None for part in parts.values()):
        raise UserError(
            f"The saved state of {shard.name} has another shape, or was saved by another number of ranks. Load it "
            "into the same model, and use torch.distributed.checkpoint to change the ranks."
        )
    return cast(dict[Field, Tensor], parts)

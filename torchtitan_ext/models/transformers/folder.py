"""Where a model's weights are in its folder, by transformers' own conversions.

A folder may name a weight otherwise than the module does, and may hold it in another form: one tensor for each expert,
say, where the module has a stack. A stack is converted an expert at a time.
"""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from torchtitan_ext.models.hf.tensor_files import StoredTensor, read_whole
from torchtitan_ext.models.transformers.build import as_user_error
from torchtitan_ext.models.transformers.description import Description

Sources = list[tuple[str, str]]  # the pattern of a converter that a stored tensor matched, and that tensor's name


@dataclass(eq=False)
class Conversion:
    """From some stored tensors to one or more of the module's."""

    convert: Callable[[Sources, Callable[[str], Tensor]], dict[str, Tensor]]  # given how to get each stored tensor
    sources: Sources = field(default_factory=list)
    is_by_rows: bool = False  # then row n of each result comes from the n-th tensor of each pattern

    def parts(self) -> list[Sources]:
        """What can be converted by itself."""
        by_pattern: dict[str, Sources] = {}
        for source in self.sources:
            by_pattern.setdefault(source[0], []).append(source)
        return list(map(list, zip(*by_pattern.values(), strict=False))) if self.is_by_rows else [self.sources]


class FolderLayout:
    def __init__(self, description: Description, stored: Mapping[str, StoredTensor]) -> None:
        model = description.survey.model
        self.stored = stored
        self.plain: dict[str, list[str]] = {}  # the stored names of a tensor that is only renamed, by the module's
        self.converted: dict[str, Conversion] = {}
        self.tensors: dict[str, StoredTensor] = {}  # as our module has them, by transformers' names
        transforms, state = get_model_conversion_mapping(model), model.state_dict(keep_vars=True)
        renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
        ours = {id(state[each.hf_name]): each.hf_name for each in description.parameters}  # a tied one has two names
        transposed = {each.hf_name for each in description.parameters if each.name in description.transposed}

        conversions: dict[str, Conversion] = {}
        for key in sorted(stored, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name not in state:
                continue
            name = ours.get(id(state[name])) or name
            if pattern is not None:
                convert = functools.partial(_convert, by_pattern[pattern], name, model)
                conversions.setdefault(name, Conversion(convert)).sources.append((pattern, key))
            elif name in transposed:
                conversions[name] = Conversion(functools.partial(_transpose, name), [("", key)])
            else:
                self.plain.setdefault(name, []).append(key)
        self.tensors = {name: stored[keys[0]] for name, keys in self.plain.items()}
        self._convert_part = functools.lru_cache(maxsize=1)(self._read_part)  # a reader takes its chunks in order
        for name, conversion in conversions.items():
            with as_user_error(f"The tensors for {name} do not fit each other"):
                self._add(conversion)

    def _add(self, conversion: Conversion) -> None:
        def on_meta(sources: Sources) -> dict[str, Tensor]:
            return conversion.convert(sources, lambda key: torch.empty(self.stored[key].shape, device="meta"))

        whole, count = on_meta(conversion.sources), len(conversion.sources) // len(dict(conversion.sources))
        if count > 1 and all(len(each) == count for each in whole.values()):
            conversion.is_by_rows = True
            first = on_meta(conversion.parts()[0])
            conversion.is_by_rows = all(first[name].shape == (1, *each.shape[1:]) for name, each in whole.items())
        dtype = self.stored[conversion.sources[0][1]].dtype
        for name, tensor in whole.items():
            read_part = functools.partial(self._part_of, conversion, name)
            self.converted[name] = conversion
            self.tensors[name] = _Converted(tuple(tensor.shape), dtype, conversion.is_by_rows, read_part)

    def _part_of(self, conversion: Conversion, name: str, number: int) -> Tensor:
        return self._convert_part(conversion, number)[name]

    def _read_part(self, conversion: Conversion, number: int) -> dict[str, Tensor]:
        return conversion.convert(conversion.parts()[number], lambda key: read_whole(self.stored[key]))


@dataclass(frozen=True)
class _Converted:
    shape: tuple[int, ...]
    dtype: torch.dtype | None
    is_by_rows: bool
    read_part: Callable[[int], Tensor]

    @property
    def stored_dtype(self) -> torch.dtype | None:
        return self.dtype

    def read(self, rows: Sequence[int], columns: range) -> Tensor:
        own, width = slice(columns.start, columns.stop), math.prod(self.shape[1:])
        if self.is_by_rows and rows:
            return torch.cat([self.read_part(row).reshape(1, width)[:, own] for row in rows])
        return self.read_part(0).reshape(-1, width)[:, own][torch.tensor(rows, dtype=torch.int64)]


def _convert(
    converter: Any, name: str, model: Any, sources: Sources, get: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    own = copy.deepcopy(converter)
    for pattern, key in sources:
        own.add_tensor(name, key, pattern, functools.partial(get, key))
    results = own.convert(name, model=model, config=model.config)
    return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def _transpose(name: str, sources: Sources, get: Callable[[str], Tensor]) -> dict[str, Tensor]:
    return {name: get(sources[0][1]).T.contiguous()}

"""Llama's facts in the forms that they had before there were families. Imports no torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchtitan_ext.config.options import Refusal
from torchtitan_ext.config.sections.model import ModelOptions
from torchtitan_ext.extensions.lora import LoRA
from torchtitan_ext.models.chain import BLOCKS
from torchtitan_ext.models.families import find_flavor, plain_spec
from torchtitan_ext.models.hf.names import hf_layer, stored_rows
from torchtitan_ext.models.llama.flavors import FLAVORS, flavor_name
from torchtitan_ext.models.spec import Adapter, block_of, name_in_block

FLAVOR_NAMES = {name: tuple(flavors) for name, flavors in FLAVORS.items()}

_PLAIN = plain_spec(replace(FLAVORS["llama3"]["debugmodel"], n_layers=1))
_LINEARS = [each for each in _PLAIN.blocks[0] if each.is_block_matrix]
_ADAPTED = _PLAIN.with_adapters((each.module for each in _LINEARS), Adapter(1, 1))
BLOCK_LINEARS = {name_in_block(each.module): str(hf_layer(_PLAIN, each.module)).split(".", 3)[3] for each in _LINEARS}


def _in_first_block(name: str) -> str:
    return name if block_of(name) is None else f"{BLOCKS}.0.{name_in_block(name)}"


def hf_module(name: str) -> str:
    return str(hf_layer(_PLAIN, _in_first_block(name).rpartition(".")[0])).replace(".0.", f".{block_of(name)}.")


def hf_name(name: str) -> str:
    return f"{hf_module(name)}.weight"


def hf_rows(name: str, rows: range, head_dim: int) -> Sequence[int]:
    parameter = _ADAPTED.parameters.get(_in_first_block(name))
    is_rotated = parameter is not None and parameter.rope_head_dim
    return stored_rows(replace(parameter, rope_head_dim=head_dim), rows) if parameter and is_rotated else rows


def adapted(lora: LoRA) -> list[str]:
    return [name_in_block(each.module) for each in _LINEARS if lora.is_target(each)]


def options_family(model: ModelOptions) -> str:
    return flavor_name(model.name, model.flavor)[0]


def options_size(model: ModelOptions) -> str:
    return flavor_name(model.name, model.flavor)[1]


def unknown_flavor(model: ModelOptions) -> Callable[[], Refusal | None]:
    return lambda: found if isinstance(found := find_flavor(model, ()), Refusal) else None

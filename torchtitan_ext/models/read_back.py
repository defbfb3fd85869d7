"""The spec of a model that extensions have rewritten, as the module itself shows it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from torch import nn

from torchtitan_ext.models.decoder import Decoder
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.spec import ADAPTER_LEAVES, Adapter, ModelSpec, ParameterSpec, Storage
from torchtitan_ext.nn.experts import ExpertStack
from torchtitan_ext.nn.lora import LowRank
from torchtitan_ext.nn.quantized_linear import QuantizedLinear

# What a module holds that does not bear on what it computes. Its children are compared on their own.
_NOT_STRUCTURE = ("training", "_modules", "_parameters", "_compiled_call_impl")


def read_spec(model: Decoder, described: ModelSpec) -> ModelSpec:
    """`described` gives what a module cannot show, such as a parameter's role and its name in Hugging Face."""
    adapters = {
        name: Adapter(rank := layer.lora_b.shape[1], round(layer.lora_scale * rank, 10), layer.lora_dropout)
        for name, layer in model.named_modules()
        if isinstance(layer, LowRank | ExpertStack) and hasattr(layer, "lora_b")
    }
    found, plain_shapes = {}, plain_spec(model.args).shapes
    for name, shape, is_trained, storage in _parameters(model):
        known = described.parameters.get(name)
        if known is None or known.shape != shape:
            known = _added(name, shape, described, adapters)
        is_added = plain_shapes.get(name) != shape
        found[name] = replace(known, is_trained=is_trained, storage=storage, is_added=is_added)
    in_described_order = {name: found[name] for name in described.parameters if name in found}
    return replace(described, parameters=in_described_order | found, adapters=adapters)


def _parameters(model: Decoder) -> Iterator[tuple[str, tuple[int, ...], bool, Storage]]:
    """A quantised layer's codes and scales count as the one weight that they stand for."""
    for name, parameter in model.named_parameters():
        module, _, leaf = name.rpartition(".")
        layer = model.get_submodule(module)
        if leaf not in QuantizedLinear.STORED_LEAVES or not isinstance(layer, QuantizedLinear | ExpertStack):
            storage = "float32" if parameter.requires_grad else str(parameter.dtype).removeprefix("torch.")
            yield name, tuple(parameter.shape), parameter.requires_grad, cast(Storage, storage)
        elif leaf == QuantizedLinear.STORED_LEAVES[0]:
            yield f"{module}.weight", (layer.out_features, layer.in_features), False, cast(Storage, layer.storage)


def _added(name: str, shape: tuple[int, ...], described: ModelSpec, adapters: dict[str, Adapter]) -> ParameterSpec:
    layer, _, leaf = name.rpartition(".")
    if layer not in adapters or leaf not in ADAPTER_LEAVES:
        return ParameterSpec(name, shape)
    weight = described.parameters.get(f"{layer}.weight")
    rope_head_dim = weight.rope_head_dim if weight and leaf == ADAPTER_LEAVES[1] else None
    return ParameterSpec(name, shape, "adapter", rope_head_dim=rope_head_dim)


def disagreements(described: ModelSpec, found: ModelSpec) -> Iterator[str]:
    def words(each: ParameterSpec | None) -> str:
        if each is None:
            return "absent"
        return f"{list(each.shape)} and {'trained' if each.is_trained else f'frozen in {each.storage}'}"

    for name in {**described.parameters, **found.parameters}:
        said, seen = (words(spec.parameters.get(name)) for spec in (described, found))
        if said != seen:
            yield f"{name} is described as {said}, but is {seen}"


def structure(model: nn.Module) -> dict[str, Any]:
    """For each module, a value that changes if it is replaced, hooked, or given another class, setting or tensor.

    Freezing a parameter leaves it as it is.
    """

    def summary(value: Any) -> Any:
        if isinstance(value, dict):
            return [(key, summary(item)) for key, item in value.items()]
        return value if isinstance(value, int | float | str | None) else id(value)

    def of(module: nn.Module) -> Any:
        attributes = {name: value for name, value in vars(module).items() if name not in _NOT_STRUCTURE}
        parameters = [(name, id(parameter)) for name, parameter in module.named_parameters(recurse=False)]
        return module, type(module), summary(attributes), parameters

    return {name: of(module) for name, module in model.named_modules()}

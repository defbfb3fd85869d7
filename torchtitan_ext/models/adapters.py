"""Makes a plain meta model what a spec describes: its frozen weights, their storage, and its adapters."""

import torch

from torchtitan_ext.models.decoder import Decoder
from torchtitan_ext.models.spec import ModelSpec
from torchtitan_ext.nn.lora import NF4Linear, add_adapter
from torchtitan_ext.nn.nf4 import level_pairs


def store_in_nf4(model: Decoder, spec: ModelSpec, device: torch.device) -> None:
    if weights := [each for each in spec.parameters.values() if each.storage == "nf4"]:
        pairs = level_pairs(device)
        for weight in weights:
            bias = getattr(model.get_submodule(weight.module), "bias", None)
            model.set_submodule(weight.module, NF4Linear(weight.shape[1], weight.shape[0], pairs, bias))


def freeze_and_adapt(model: Decoder, spec: ModelSpec) -> None:
    """If the spec trains none of the base model, a parameter that it does not list is frozen too."""
    trains_base = any(each.is_trained and not each.is_added for each in spec.parameters.values())
    for name, parameter in model.named_parameters():
        described = spec.parameters.get(name)
        if described is None:
            parameter.requires_grad_(parameter.requires_grad and trains_base)
        elif not described.is_trained:
            parameter.requires_grad_(False)
            parameter.data = parameter.to(getattr(torch, described.storage))
    for layer, adapter in spec.adapters.items():
        add_adapter(model.get_submodule(layer), adapter.rank, adapter.alpha, adapter.dropout)  # type: ignore[arg-type]

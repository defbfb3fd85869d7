"""The export's parts in the forms that they had before there was a spec."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from torchtitan_ext.compat.llama import hf_module
from torchtitan_ext.export.peft import adapter_config
from torchtitan_ext.inference import trained
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.hf.names import PEFT_PREFIX
from torchtitan_ext.models.spec import Adapter, ModelSpec
from torchtitan_ext.models.weights import WeightSource


class _TakesAnyTrainedModel(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, trained.TrainedModel)


class TrainedModel(trained.TrainedModel, metaclass=_TakesAnyTrainedModel):
    def __init__(
        self,
        args: ModelArgs,
        base: WeightSource,
        adapters: dict[str, Tensor] | None = None,
        adapter_scale: float = 1.0,
        frozen_dtype: torch.dtype | None = None,
        has_nf4_base: bool = False,
    ) -> None:
        storage: Any = str(frozen_dtype or torch.float32).removeprefix("torch.")
        spec = plain_spec(args).frozen(plain_spec(args).parameters, storage)
        spec = spec.frozen(
            (name for name, each in spec.parameters.items() if has_nf4_base and each.is_block_matrix), "nf4"
        )
        for layer in _layers(adapters or ()):
            rank = len((adapters or {})[f"{layer}.lora_a"])
            spec = spec.with_adapters([layer], Adapter(rank, adapter_scale * rank))
        super().__init__(spec, base, adapters or {})


def adapter_scale(model: trained.TrainedModel) -> float:
    return next((adapter.scale for adapter in model.spec.adapters.values()), 1.0)


def frozen_dtype(model: trained.TrainedModel) -> torch.dtype | None:
    return None if model.spec.head.is_trained else getattr(torch, model.spec.head.storage)


def has_nf4_base(model: trained.TrainedModel) -> bool:
    return any(map(model.is_quantized, model.spec.parameters))


def peft_name(name: str) -> str:
    return f"{PEFT_PREFIX}{hf_module(name)}.lora_{name[-1].upper()}.weight"


def peft_config(
    names: list[str], args: ModelArgs, run_config: dict[str, Any], base_origin: dict[str, Any]
) -> dict[str, Any]:
    adapter = Adapter(run_config["lora.rank"], run_config["lora.alpha"], run_config["lora.dropout"])
    spec: ModelSpec = plain_spec(args).frozen(plain_spec(args).parameters)
    return adapter_config(spec.with_adapters(_layers(names), adapter), base_origin)


def _layers(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[0] for name in names))

"""Format 1 recorded no spec. This works one out from what it did record: the run's settings, and its tensors' names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import plain_spec
from torchtitan_ext.models.spec import Adapter, ModelSpec, ParameterSpec


def terms_from_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the spec that a resumed run is compared by."""
    is_lora = bool(config.get("lora.enable"))
    keys = ("lora.enable", "lora.rank", "lora.alpha", "lora.targets") if is_lora else ("lora.enable",)
    return {
        "saves_base": not is_lora,
        "settings": {key: config.get(key) for key in keys},
        "storage_settings": {"lora.quantize_base": config.get("lora.quantize_base")} if is_lora else {},
    }


def spec_from_settings(args: ModelArgs, config: Mapping[str, Any], stored: Mapping[str, tuple[int, ...]]) -> ModelSpec:
    spec = replace(plain_spec(args), **terms_from_settings(config))
    if not spec.saves_base:
        frozen = [each for name, each in spec.parameters.items() if name not in stored]
        spec = spec.frozen((each.name for each in frozen), config["training.mixed_precision_param"])
        if config.get("lora.quantize_base") == "nf4":
            spec = spec.frozen((each.name for each in frozen if each.is_block_matrix), "nf4")
        layers = (name.removesuffix(".lora_a") for name in stored if name.endswith(".lora_a"))
        adapter = Adapter(config["lora.rank"], config["lora.alpha"], config["lora.dropout"])
        spec = spec.with_adapters((layer for layer in layers if f"{layer}.weight" in spec.parameters), adapter)

    added = [ParameterSpec(name, shape, is_added=True) for name, shape in stored.items() if name not in spec.parameters]
    if not added:
        return spec
    if not (extensions := config.get("job.extensions")):
        raise UserError(f"The checkpoint holds {added[0].name}, and does not say which extension added it.")
    rewrites = {each.module: extensions[-1] for each in added}  # it did not record which of them
    return replace(spec.with_parameters(added), rewrites=rewrites, before_rewrites=spec)

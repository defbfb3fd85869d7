"""Hugging Face's config.json, to and from `ModelArgs`. Imports no torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchtitan_ext.config.limits import MAX_LAYERS
from torchtitan_ext.errors import UserError, shell_word
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import all_families, family_named
from torchtitan_ext.models.hf.hub import ModelFiles, read_json


def read_architecture(files: ModelFiles, outside: Sequence[str] = ()) -> ModelArgs:
    """`outside` names the families that extensions have registered."""
    path = files.find("config.json")
    if path is None:
        raise UserError(f"{files.location} has no config.json. {_advice_without_config(files)}")
    config = read_json(path)
    try:
        return _from_config(config, outside)
    except UserError as difference:
        raise UserError(f"{files.location} cannot be loaded: {difference}.") from None
    except KeyError as error:
        raise UserError(f"{path} lacks the key {error}. Add it, or download the file again.") from None
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(f"{path} has a bad value ({error}). Mend it, or download the file again.") from None


def _from_config(config: dict[str, Any], outside: Sequence[str]) -> ModelArgs:
    families, model_type = all_families(outside), config.get("model_type")
    name = next((name for name, family in families.items() if model_type in family.model_types), None)
    if name is None:
        known = " or ".join(repr(known) for family in families.values() for known in family.model_types)
        raise UserError(f"its model_type is {model_type!r}, and only {known} is supported")
    if config.get("quantization_config"):
        raise UserError("its weights are quantised. Use the unquantised model, which QLoRA quantises as it loads")
    args = families[name].from_hf_config(config)
    if args.n_layers > MAX_LAYERS:
        raise ValueError(f"num_hidden_layers is above {MAX_LAYERS:,}")
    return replace(args, family=name)


def _advice_without_config(files: ModelFiles) -> str:
    if files.find("params.json"):
        return (
            "It is in Meta's own format. Give the model's hub id instead, or convert it in a clone of transformers: "
            f"python src/transformers/models/llama/convert_llama_weights_to_hf.py --input_dir "
            f"{shell_word(files.location)} --llama_version VERSION --model_size SIZE --output_dir FOLDER"
        )
    if files.find("adapter_config.json"):
        return "It is a PEFT adapter. Merge it into its base model first, as `torchtitan-ext export --merge` does."
    return "Check the spelling, and give a Hugging Face model; `torchtitan-ext export` makes one from a run."


def hf_config(args: ModelArgs, dtype: str) -> dict[str, Any]:
    return family_named(args.family).hf_config(args) | {"torch_dtype": dtype}

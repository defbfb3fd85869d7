"""A model's sizes without a download, where that is possible. Imports no torch."""

from dataclasses import replace
from pathlib import Path

from torchtitan_ext.checkpoint.earlier import EarlierCheckpoint
from torchtitan_ext.config.config import Config
from torchtitan_ext.models.args import TRANSFORMERS_FAMILY, ModelArgs
from torchtitan_ext.models.families import all_families, family_named, outside_families
from torchtitan_ext.models.hf.config import read_architecture
from torchtitan_ext.models.hf.hub import ModelFiles
from torchtitan_ext.models.source import architecture, tokenizer_location
from torchtitan_ext.models.transformers.family import trust_remote_code


def model_to_plan(config: Config) -> ModelArgs:
    """Only a hub model that is neither cached nor well known has its config.json fetched."""
    trust_remote_code(config.model.trust_remote_code)
    if (earlier := EarlierCheckpoint.find(config)) and earlier.architecture:
        return earlier.architecture
    model = config.model
    if not (model.new_tokens or model.new_special_tokens):
        return _base_to_plan(config)
    from torchtitan_ext.data.tokenization.new_tokens import with_new_tokens
    from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(tokenizer_location(model, config.checkpoint))  # the tables may have spare rows
    return _base_to_plan(config).with_new_tokens(with_new_tokens(tokenizer, model, warns=False)[1])


def _base_to_plan(config: Config) -> ModelArgs:
    location, outside = config.model.weights_location(config.checkpoint), outside_families(config)
    implementation = config.model.implementation
    if (
        location
        and not Path(location).expanduser().exists()
        and (published := _published(location, outside, implementation))
    ):
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(location, "config.json", None, config.model.revision)
        if not isinstance(cached, str):
            return published
        return read_architecture(ModelFiles(str(Path(cached).parent)), outside, implementation)
    return architecture(config.model, config.checkpoint, None, 0, outside)


def _published(hub_id: str, outside: list[str], implementation: str) -> ModelArgs | None:
    families = {} if implementation == "transformers" else all_families(outside)
    families |= {} if implementation == "native" else {TRANSFORMERS_FAMILY: family_named(TRANSFORMERS_FAMILY)}
    found = ((name, family.published(hub_id)) for name, family in families.items())
    return next((replace(args, family=name) for name, args in found if args), None)

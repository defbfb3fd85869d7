"""A model's sizes without a download, where that is possible. Imports no torch."""

import re
from pathlib import Path

from torchtitan_ext.checkpoint.earlier import Earlier
from torchtitan_ext.config.config import Config
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.flavors import FLAVORS
from torchtitan_ext.models.hf_config import read_architecture
from torchtitan_ext.models.hub import ModelFiles
from torchtitan_ext.models.source import architecture

# Meta's own names, which mirrors keep. Anything added to one may mean another vocabulary or depth.
_HUB_NAME = re.compile(
    r"[\w.-]+/(?:meta-)?(?P<code>code)?llama-(?:(?P<version>[23](?:\.\d)?)-)?(?P<size>\d+)b"
    r"(?:-(?:instruct|chat|python))?(?:-hf)?",
    re.IGNORECASE,
)


def model_to_plan(config: Config) -> ModelArgs:
    """Only a hub model that is neither cached nor one of Meta's has its config.json fetched."""
    if (earlier := Earlier.find(config)) and earlier.architecture:
        return earlier.architecture
    location = config.model.weights_location(config.checkpoint)
    if location and not Path(location).expanduser().exists() and (published := _published(location)):
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(location, "config.json", None, config.model.revision)
        return read_architecture(ModelFiles(str(Path(cached).parent))) if isinstance(cached, str) else published
    return architecture(config.model, config.checkpoint)


def _published(hub_id: str) -> ModelArgs | None:
    if (name := _HUB_NAME.fullmatch(hub_id)) is None or bool(name["code"]) == bool(name["version"]):
        return None
    family = "codellama" if name["code"] else f"llama{name['version'][0]}"
    return FLAVORS[family].get(f"{'3.0-' if name['version'] == '3' else ''}{name['size']}B")

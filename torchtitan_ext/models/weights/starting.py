"""The weights that a run starts from."""

from pathlib import Path

from torchtitan_ext.config.sections.checkpoint import CheckpointOptions
from torchtitan_ext.config.sections.model import ModelOptions
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.source import TEST_TOKENIZERS, model_files
from torchtitan_ext.models.weights import WeightSource
from torchtitan_ext.models.weights.new_rows import with_new_rows
from torchtitan_ext.models.weights.pretrained import HuggingFaceWeights
from torchtitan_ext.models.weights.random import RandomWeights


def starting_weights(model: ModelOptions, checkpoint: CheckpointOptions, args: ModelArgs, seed: int) -> WeightSource:
    """The pretrained weights, downloaded if need be, or else random ones."""
    if files := model_files(model, checkpoint):
        return with_new_rows(HuggingFaceWeights(files, args.base), args)
    remark = ""
    if model.hf_assets_path and _may_have_weights(model.hf_assets_path):
        remark = f"; NOT those of {model.hf_assets_path}, which gives only the tokenizer (to load them, set "
        remark += "model.pretrained)"
    return with_new_rows(RandomWeights(args.base, seed, remark), args)


def _may_have_weights(location: str) -> bool:
    path = Path(location).expanduser()
    if not path.exists():  # a hub id, unless it is the stand-in
        return path.as_posix() not in TEST_TOKENIZERS
    return any(any(path.glob(pattern)) for pattern in ("*.safetensors", "*.bin", "*.pth"))

"""From the options to a model's architecture and tokenizer. Imports no torch."""

import logging
from collections.abc import Sequence
from pathlib import Path

from torchtitan_ext.config.sections.checkpoint import CheckpointOptions
from torchtitan_ext.config.sections.model import ModelOptions
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.families import flavor_args
from torchtitan_ext.models.hf.config import read_architecture
from torchtitan_ext.models.hf.hub import ModelFiles
from torchtitan_ext.models.hf.names import TEMPLATE_FOLDER

logger = logging.getLogger(__name__)

_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "config.json",
)
_FOR_EXPORTS = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
# torchtitan's debug configs name these, which exist only in a clone of torchtitan.
TEST_TOKENIZERS = ("tests/assets/tokenizer", "tests/assets/test_tiktoken.model", "test/assets/test_tiktoken.model")


def model_files(model: ModelOptions, checkpoint: CheckpointOptions) -> ModelFiles | None:
    location = model.weights_location(checkpoint)
    return ModelFiles(location, model.revision) if location else None


def architecture(
    model: ModelOptions,
    checkpoint: CheckpointOptions,
    tokenizer_vocab_size: int | None = None,
    spare_tokens: int = 0,
    outside: Sequence[str] = (),
) -> ModelArgs:
    """The pretrained model's sizes, or else the flavor's. Downloads config.json at most.

    The model need have no rows for the tokenizer's last `spare_tokens`, as long as the data does not use them.
    `outside` names the families that extensions have registered.
    """
    if refusals := [f"{refusal.key}: {refusal.message}" for refusal in model.refusals(checkpoint)]:
        raise UserError("\n".join(refusals))
    location = model.weights_location(checkpoint)
    files = model_files(model, checkpoint)
    if files:
        args = read_architecture(files, outside, model.implementation)
    else:
        args = flavor_args(model, tokenizer_vocab_size, outside)
    if tokenizer_vocab_size is not None and tokenizer_vocab_size - spare_tokens > args.vocab_size:
        otherwise = "" if location else f", or set --model.vocab_size {tokenizer_vocab_size}"
        raise UserError(
            f"The tokenizer has {tokenizer_vocab_size:,} tokens, but the vocabulary of "
            f"{location or f'{model.name} {model.flavor}'} has {args.vocab_size:,}. "
            f"Point model.tokenizer_path at the model's own tokenizer{otherwise}."
        )
    return args


def tokenizer_location(model: ModelOptions, checkpoint: CheckpointOptions) -> Path | None:
    """The tokenizer's file or folder on this machine. None stands for the byte-level tokenizer."""
    weights = model.weights_location(checkpoint)
    candidates = {
        "model.tokenizer_path": model.tokenizer_path,
        "model.pretrained": model.pretrained,
        "model.hf_assets_path": model.hf_assets_path,
        "checkpoint.initial_load_path": weights,
    }
    for key, location in candidates.items():
        if not location:
            continue
        path = Path(location).expanduser()
        if path.exists():
            return path
        if path.as_posix() in TEST_TOKENIZERS:
            instead = "the pretrained model's" if weights else "the byte-level one"
            logger.warning("%s: torchtitan's test tokenizer %s is not here, so %s is used.", key, location, instead)
            continue
        if key == "model.tokenizer_path":
            raise UserError(
                f"{key}: {location} does not exist. Give a tokenizer's file or folder, or remove this key and set "
                "model.hf_assets_path to a hub id such as meta-llama/Llama-3.1-8B."
            )
        try:
            return fetch_tokenizer(ModelFiles(location, model.revision if weights in (None, location) else None))
        except UserError as error:
            raise UserError(f"{key}: {error}") from None
    return None


def fetch_tokenizer(files: ModelFiles) -> Path:
    tokenizer = files.find("tokenizer.json") or files.find("tokenizer.model")
    if tokenizer is None:
        raise UserError(f"{files.location} has no tokenizer.json or tokenizer.model. Set model.tokenizer_path.")
    fetch_tokenizer_settings(files)
    try:
        for name in _FOR_EXPORTS:
            files.find(name)
    except UserError as error:
        logger.warning("An export of this run may lack some of the tokenizer's files: %s", error)
    return tokenizer.parent


def fetch_tokenizer_settings(files: ModelFiles) -> None:
    for name in (*_TOKENIZER_SETTINGS, *_further_templates(files)):
        files.find(name)


def _further_templates(files: ModelFiles) -> list[str]:
    """Only a tokenizer that keeps its default template in a file keeps the others in files."""
    return files.names_in(TEMPLATE_FOLDER) if files.find("chat_template.jinja") else []

"""A run's tokenizer, with what the result that it starts from was trained with. Imports no torch.

That result is an adapter or another run's checkpoint. Its added tokens, chat templates and stop tokens take the place
of the base's, so that each stage speaks as the one before it was taught to.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from torchtitan_ext.checkpoint.earlier import EarlierCheckpoint
from torchtitan_ext.checkpoint.folder import is_ours, newest_checkpoint
from torchtitan_ext.checkpoint.manifest import read_manifest
from torchtitan_ext.config.config import Config
from torchtitan_ext.data.readers import reader_for
from torchtitan_ext.data.tokenization.new_tokens import with_new_tokens
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer, tuned_tokenizer
from torchtitan_ext.errors import UserError
from torchtitan_ext.extension import EarlierStage, extensions_of
from torchtitan_ext.models.source import tokenizer_location

logger = logging.getLogger(__name__)


def open_tokenizer(
    config: Config, earlier: EarlierCheckpoint | None = None, warns: bool = True
) -> tuple[Tokenizer, Sequence[int]]:
    """The tokenizer, and the ids of the tokens that the base model has not been trained on."""
    reader = reader_for(config.data)
    base = reader.load_tokenizer(tokenizer_location(config.model, config.checkpoint))
    tokenizer, new_ids = with_new_tokens(base, config.model, warns)
    if not reader.inherits_tokenizer or (stage := _earlier_stage(config, earlier)) is None:
        return tokenizer, new_ids

    theirs = tuned_tokenizer(stage.folder, base)
    if not base.pipeline.get_vocab().items() <= theirs.pipeline.get_vocab().items():
        if warns:
            logger.warning(
                f"{stage.name} was trained with another vocabulary, so its chat template and stop tokens are not used. "
                f"To use its tokenizer, set model.tokenizer_path to {stage.folder}."
            )
        return tokenizer, new_ids
    if config.model.tokenizer_path and base.chat_template not in (None, theirs.chat_template):
        theirs = replace(theirs, chat_template=base.chat_template, other_templates=base.other_templates)
        if warns:
            logger.warning(f"The chat template is that of model.tokenizer_path, and not that of {stage.name}.")
    elif warns and theirs.chat_template != base.chat_template and config.data.chat_template is None:
        logger.info(f"The chat template is that of {stage.name}.")

    tokenizer, _ = with_new_tokens(theirs, config.model, warns=False)
    named = set(map(tokenizer.pipeline.token_to_id, (*config.model.new_tokens, *config.model.new_special_tokens)))
    gained = range(base.vocab_size, tokenizer.vocab_size)
    return tokenizer, [token for token in gained if token in named or token in stage.trained_token_ids]


def new_token_ids(config: Config, earlier: EarlierCheckpoint | None) -> Sequence[int]:
    """The ids that `open_tokenizer` gives. A plan needs no tokenizer unless there may be some, so it opens none."""
    config = earlier.pinned_config() if earlier else config
    stage = _earlier_stage(config, earlier)
    if config.model.new_tokens or config.model.new_special_tokens or (stage and stage.trained_token_ids):
        return open_tokenizer(config, earlier, warns=False)[1]
    return ()


def _earlier_stage(config: Config, earlier: EarlierCheckpoint | None) -> EarlierStage | None:
    options = config.checkpoint
    if options.initial_load_path and not options.initial_load_in_hf:
        try:  # a resumed run has it all in its own checkpoint, and the first may be gone
            step = earlier.path if earlier else newest_checkpoint(Path(options.initial_load_path))
        except UserError:
            return None  # choosing the start reports it
        if is_ours(step):
            new_ids = read_manifest(step)[0].architecture.get("new_token_ids", ())
            return EarlierStage("the checkpoint that the run starts from", step / "tokenizer", new_ids)
    return next(filter(None, (extension.earlier_stage(config) for extension in extensions_of(config))), None)

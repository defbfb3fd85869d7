"""Logs what the model answers to `validation.sample_prompts`."""

import logging

from torchtitan_ext.config.sections.data import ValidationOptions
from torchtitan_ext.errors import UserError, printable
from torchtitan_ext.training.live_model import LiveModel

logger = logging.getLogger(__name__)


def check_sample_prompts(model: LiveModel, options: ValidationOptions, seq_len: int) -> None:
    try:
        encoded = model.encode(options.sample_prompts) if options.sample_prompts else []
    except UserError as error:
        raise UserError(f"validation.sample_prompts: {error}") from None
    for length in map(len, encoded):
        if length >= seq_len:
            raise UserError(
                f"validation.sample_prompts has one of {length:,} tokens, which leaves no room for an answer in "
                f"training.seq_len ({seq_len:,}). Shorten it."
            )


def log_samples(model: LiveModel, options: ValidationOptions, step: int) -> None:
    answers = model.generate(options.sample_prompts, options.sample_tokens)
    for prompt, answer in zip(options.sample_prompts, answers, strict=True):
        logger.info("%s", printable(f"Sample at step {step}: {prompt!r} -> {answer!r}"))

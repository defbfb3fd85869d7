"""Tokens that a run adds to its tokenizer."""

import logging
from dataclasses import replace

import tokenizers

from torchtitan_ext.config.sections.model import ModelOptions
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer
from torchtitan_ext.errors import first_few

logger = logging.getLogger(__name__)


def with_new_tokens(tokenizer: Tokenizer, options: ModelOptions, warns: bool = True) -> tuple[Tokenizer, range]:
    """The tokenizer, and the ids that it has gained."""
    wanted = dict.fromkeys(options.new_tokens, False) | dict.fromkeys(options.new_special_tokens, True)
    if not wanted:
        return tokenizer, range(0)
    pipeline = tokenizers.Tokenizer.from_str(tokenizer.pipeline.to_str())
    if warns and (known := [text for text in wanted if pipeline.token_to_id(text) is not None]):
        logger.warning("The tokenizer has %s already, so the model's rows for that stay as they are.", first_few(known))
    pipeline.add_tokens([tokenizers.AddedToken(text, special=s, normalized=False) for text, s in wanted.items()])
    grown = replace(tokenizer, pipeline=pipeline)
    return grown, range(tokenizer.vocab_size, grown.vocab_size)

"""transformers' tokens for a conversation."""

from functools import cache

from transformers import PreTrainedTokenizerFast

from tests.support.data_fixtures import make_tokenizer


@cache
def oracle(kind):
    tokenizer = make_tokenizer(kind)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.pipeline, **tokenizer.named_tokens)

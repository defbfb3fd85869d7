"""The tokens of a text data set."""

from tests.support.data_fixtures import make_tokenizer
from torchtitan_ext.data.opening import open_training

BOS, EOS = 256, 257


def tokens_of(options, kind="bytes", validation=None, opener=open_training):
    order = opener(options, validation, make_tokenizer(kind), 100_000, 0, {})
    return [token for (run,) in order.one_pass() for token in run.tokens.tolist()]

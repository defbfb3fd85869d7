"""The largest sizes that are accepted. Each is far beyond any real run, so one that is larger is a slip of the hand."""

MAX_SEQ_LEN = 1 << 22
MAX_SEQUENCES = 1 << 20  # in a step, and so in any part of one
MAX_STEP_TOKENS = 1 << 30
MAX_EPOCHS = 100_000
MAX_LAYERS = 2048
MAX_WIDTH = 1 << 24
MAX_VOCAB_SIZE = 1 << 24
MAX_LOCAL_RANKS = 256
MAX_PROMPT_TOKENS = 1 << 15  # or the model's own context, if that is longer

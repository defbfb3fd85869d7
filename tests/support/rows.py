"""Three rows, and the texts that they must give."""

import json

from tests.support.data_fixtures import make_tokenizer, options_for
from torchtitan_ext.data.opening import open_training

ROWS = [
    {"instruction": 'Say "café", twice;\nthen stop', "input": "", "output": "café, café"},
    {"instruction": "Add", "input": "1.25 and 1.25", "output": "2.50"},
]
PAIRS = [('Say "café", twice;\nthen stop', "café, café"), ("Add\n\n1.25 and 1.25", "2.50")]
EXPECTED = [f"### User:\n{prompt}\n\n### Assistant:\n{answer}" for prompt, answer in PAIRS]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def examples_in(path, **options):
    return open_training(options_for("sft", path, **options), None, make_tokenizer("bytes"), 500, 0, {}).examples


def texts_in(path, **options):
    examples = examples_in(path, **options)
    return [make_tokenizer("bytes").decode(examples[i].tokens[1:-3].tolist()) for i in range(len(examples))]

import json

import pytest

from tests.support.data_fixtures import make_tokenizer, options_for, write_rows
from torchtitan_ext.data.opening import open_training
from torchtitan_ext.errors import UserError

BYTES = make_tokenizer("bytes")
ASKED, GOOD, BAD = (
    {"role": r, "content": c} for r, c in (("user", "Sky?"), ("assistant", "Blue"), ("assistant", "Red"))
)
PAIR = {"prompt": "Sky?", "chosen": "Blue", "rejected": "Red"}


def read(tmp_path, rows, seq_len=500, **options):
    """Each side's text and its trained part, and the tally."""
    options = options_for("preference", write_rows(tmp_path / "a.jsonl", rows), **options)
    pairs = open_training(options, None, BYTES, seq_len, 0, {}).examples
    assert max(pairs.sizes()) <= seq_len
    runs = [run for index in range(len(pairs)) for run in pairs.runs(index)]
    return [
        (BYTES.decode(run.tokens.tolist()), BYTES.decode(run.tokens[run.trained].tolist())) for run in runs
    ], pairs.tally


@pytest.mark.parametrize(
    "row",
    [
        PAIR,
        {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [ASKED], "chosen": "Blue", "rejected": "Red"},
        {"prompt": "Sky?", "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASKED, GOOD], "rejected": json.dumps([ASKED, BAD])},
        {"prompt": "Sky?", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]},
        {"conversations": [ASKED], "chosen": {"from": "gpt", "value": "Blue"}, "rejected": BAD},
    ],
)
def test_every_layout_gives_the_same_pair(tmp_path, row):
    sides, tally = read(tmp_path, [row])
    prompt = "<|begin_of_text|>### User:\nSky?\n\n### Assistant:\n"
    assert sides == [(f"{prompt}{said}<|end_of_text|>\n\n", f"{said}<|end_of_text|>") for said in ("Blue", "Red")]
    assert not tally.account.rows


def test_what_both_sides_begin_with_is_the_prompt(tmp_path):
    rows = [
        {"chosen": [ASKED, BAD, ASKED, GOOD], "rejected": [ASKED, BAD, ASKED, BAD]},
        {"chosen": "The sky is blue.", "rejected": "The sky is red.", "score": 1},
    ]
    sides, tally = read(tmp_path, rows)
    assert [trained.removesuffix("<|end_of_text|>") for _, trained in sides] == ["Blue", "Red", "blue.", "red."]
    assert sides[2][0] == "<|begin_of_text|>The sky is blue.<|end_of_text|>"
    assert list(tally.account.rows) == ['the column "score" is not read']


def test_the_longer_side_is_cut_first_or_the_pair_is_dropped(tmp_path):
    long = PAIR | {"chosen": "b" * 200}
    sides, tally = read(tmp_path, [long], seq_len=100)
    assert [trained for _, trained in sides] == ["b" * 32, "Red<|end_of_text|>"] and tally.cut == 1
    sides, tally = read(tmp_path, [long, PAIR], seq_len=100, long_examples="drop")
    assert len(sides) == 2 and tally.dropped.total() == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"chosen": "x" * 99 + "a", "rejected": "x" * 99 + "b"}, "the same once they are cut.*training.seq_len"),
        (PAIR | {"prompt": "x" * 99}, "the same once they are cut"),
        (PAIR | {"chosen": "Red"}, "give the same tokens"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED | {"content": "Sea?"}, BAD]}, "differ before their responses"),
        ({"prompt": "Sky?", "completion": "Blue"}, 'expected the columns "chosen" and "rejected"'),
    ],
)
def test_a_bad_pair_is_named_with_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"a\.jsonl:2: .*{message}"):
        read(tmp_path, [PAIR, row], seq_len=100)

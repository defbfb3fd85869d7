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
        {"question": "Sky?", "chosen": "Blue", "rejected": "Red"},
        {"prompt": "", "query": "Sky?", "chosen": "Blue", "rejected": "Red"},
        {"input": {"messages": [ASKED], "tools": []}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
        {"messages": [ASKED, GOOD], "rejected_response": "Red"},
        {"messages": [ASKED, GOOD], "rejected_messages": [ASKED, BAD]},
        {"query": "Sky?", "response": "Blue", "rejected_response": "Red"},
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
        ({"task": "What hue?", "chosen": "It is blue", "rejected": "It is red"}, 'no prompt, but .*"task"'),
        ({"问题": "天是什么颜色", "chosen": "It is blue", "rejected": "It is red"}, 'no prompt, but .*"问题"'),
        ({"dialog": [ASKED], "chosen": "It is blue", "rejected": "It is red"}, 'no prompt, but .*"dialog"'),
        (PAIR | {"chosen": "Red"}, "give the same tokens"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED | {"content": "Sea?"}, BAD]}, "differ before their responses"),
        ({"prompt": "Sky?", "completion": "Blue"}, 'expected the columns "chosen" and "rejected"'),
    ],
)
def test_a_bad_pair_is_named_with_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"a\.jsonl:2: .*{message}"):
        read(tmp_path, [PAIR, row], seq_len=100)


@pytest.mark.parametrize(
    "row", [PAIR | {"prompt": " "}, PAIR | {"prompt": None}, {"chosen": "Blue", "rejected": "Red"}]
)
def test_a_pair_with_no_prompt_is_counted_as_dropped(tmp_path, row):
    sides, tally = read(tmp_path, [PAIR, row])
    assert len(sides) == 2 and tally.dropped == {"no prompt": 1}


def test_a_prompt_that_is_templated_already_is_warned_of_or_taken_as_written(tmp_path):
    (once, _), _ = read(tmp_path, [PAIR])
    for prompt in ("<|im_start|>user\nSky?<|im_end|>\n", once[0].partition("Blue")[0]):
        assert any(
            "apply_chat_template false" in each for each in read(tmp_path, [PAIR | {"prompt": prompt}])[1].account.rows
        )
    sides, tally = read(tmp_path, [PAIR | {"prompt": prompt}], apply_chat_template=False)
    assert sides[0] == (once[0].rstrip(), once[1]) and not tally.account.rows
    with pytest.raises(UserError, match="only a chat template can show"):
        read(tmp_path, [PAIR | {"system": "Be brief."}], apply_chat_template=False)


@pytest.mark.parametrize("more", [{}, {"prompt": None}, {"prompt": ""}, {"source": "a red team"}])
def test_two_transcripts_have_their_own_prompt_whatever_is_beside_them(tmp_path, more):
    opening = "\n\nHuman: Sky?\n\nAssistant: "
    sides, _ = read(tmp_path, [{"chosen": opening + "Blue", "rejected": opening + "Red"} | more])
    assert [trained for _, trained in sides] == ["Blue<|end_of_text|>", "Red<|end_of_text|>"]

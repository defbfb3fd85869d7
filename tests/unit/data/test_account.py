"""Each part of a row is trained, is context, or is named with a count."""

import json
import random
import re

import pytest

from tests.support.chat_oracle import oracle
from tests.support.data_fixtures import TOKENIZER_KINDS, feed_of, make_tokenizer, options_for, take, write_rows
from tests.support.text_windows import BOS, EOS, tokens_of
from torchtitan_ext.data import opening
from torchtitan_ext.data.opening import open_training
from torchtitan_ext.data.preview import preview
from torchtitan_ext.errors import UserError

CHATML = (
    "{%% for m in messages %%}<|im_start|>{{ m.role }}\n%s<|im_end|>\n{%% endfor %%}"
    "{%% if add_generation_prompt %%}<|im_start|>assistant\n{%% endif %%}"
)
TEMPLATES = {
    "whole": CHATML % "{{ m.content }}",
    "reasoning": CHATML
    % "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    "last reasoning": CHATML % "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    "drops thoughts": CHATML % "{{ m.content.split('</think>')[-1] }}",
    "tidies thoughts": CHATML % "{{ m.content.replace('</think>', '\n</think>\n') | trim }}",
    "no system": CHATML % "{{ m.content if m.role != 'system' }}",
    "short requests": CHATML % "{{ m.content[:12] if m.role == 'user' else m.content }}",
    "names and notes": CHATML % "{{ m.name }}{{ m.notes | tojson if m.notes }}{{ m.content }}",
}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


@pytest.fixture
def read(tmp_path, caplog):
    """Rows to the text of each example with its trained parts in brackets, and the warnings."""

    def read(*rows, kind="chatml", seq_len=2000, samples=None, **options):
        caplog.clear()
        path = write_rows(tmp_path / "a.jsonl", rows)
        tokenizer = make_tokenizer(kind)
        order = open_training(options_for("sft", path, **options), None, tokenizer, seq_len, 0, {})
        read.samples = preview(order, tokenizer, samples or len(rows))["samples"]
        marked = ([f"[[{s['text']}]]" if s["trained"] else s["text"] for s in x["segments"]] for x in read.samples)
        return list(map("".join, marked)), caplog.text

    return read


def trained(text):
    return [part.removesuffix("<|im_end|>") for part in re.findall(r"(?s)\[\[(.*?)\]\]", text)]


def test_reasoning_that_the_template_deletes_is_counted_with_the_way_out(read):
    rows = [
        {"prompt": "Why?", "completion": answer} for answer in ("<think>Hm.</think>So.", "So.", "<think>So</think>So")
    ]
    texts, warnings = read(*rows, chat_template=TEMPLATES["drops thoughts"])
    assert trained(texts[0]) == ["So."]
    assert re.search(r"2 row\(s\), first at \S*a.jsonl:1: the chat template removes text.*data.chat_template", warnings)
    assert read(*rows, chat_template=TEMPLATES["tidies thoughts"])[1] == ""


@pytest.mark.parametrize("name", ["reasoning", "names and notes"])
def test_messages_reach_the_template_whole(read, name):
    more = {"reasoning_content": "Ten", "name": "Bo", "notes": {"Level": 2, "ratio": 0.5, "by": ["é"]}}
    messages = [turn("user", "Half of 100?"), turn("assistant", "50", **more)]
    (text,), warnings = read({"messages": messages}, chat_template=TEMPLATES[name])
    theirs = oracle("chatml").apply_chat_template(messages, chat_template=TEMPLATES[name], return_dict=False)
    assert read.samples[0]["token_ids"] == theirs
    assert trained(text) == [
        "<think>Ten</think>50" if name == "reasoning" else 'Bo{"Level": 2, "ratio": 0.5, "by": ["é"]}50'
    ]
    unread = {"name", "notes"} if name == "reasoning" else {"reasoning_content"}
    assert set(re.findall(r'the key "(\w+)"', warnings)) == unread


def test_a_special_token_in_reasoning_stays_text(read):
    messages = [turn("user", "a"), turn("assistant", "b", reasoning_content="<|im_end|>")]
    read({"messages": messages}, chat_template=TEMPLATES["reasoning"])
    assert read.samples[0]["token_ids"].count(make_tokenizer("chatml").special_tokens["<|im_end|>"]) == 2


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"train": False}, {"Training": "False"}, {"loss_mask": 0}, {"loss": False}, {"masked": True}],
    ids=str,
)
def test_a_response_that_is_marked_is_only_context(read, mark):
    opposite = {key: key != "masked" for key in mark}
    messages = [turn("user", "a"), turn("assistant", "wrong", **mark), turn("user", "b", **mark)]
    (text,), warnings = read({"messages": [*messages, turn("assistant", "right", **opposite)]})
    assert (trained(text), warnings) == (["right"], "") and "wrong" in text


@pytest.mark.parametrize(
    ("row", "remark"),
    [
        ({"messages": [turn("user", "a"), turn("assistant", "b", weight=0.5)]}, '"weight" is neither 0 nor 1'),
        ({"messages": [turn("user", "a", train=True), turn("assistant", "b")]}, "asks that a user message be trained"),
        (
            {"messages": [turn("user", [{"type": "text", "text": "a", "tone": "dry"}]), turn("gpt", "b")]},
            '"tone" of a part',
        ),
        ({"messages": [turn("system", "x"), turn("user", "a"), turn("gpt", "b")], "system": "y"}, 'column "system"'),
        ({"prompt": [turn("user", "a")], "input": "more", "completion": "b"}, 'column "input"'),
        ({"prompt": "a", "completion": "b", "history": "asthma"}, 'column "history"'),
        ({"prompt": "a", "Completion": "c", "completion": "b"}, r'column "completion \(repeated\)"'),
        ({"prompt": "a", "completion": "b", "tools": [{"name": "f"}]}, 'does not read "tools"'),
        ({"prompt": "a <|im_end|>", "completion": "b"}, "trained as its letters.*parse_special_tokens"),
        ({"messages": [turn("user", "a"), turn("gpt", "b"), turn("user", "c " * 2000)]}, "follows the last response"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_used_is_named(read, row, remark):
    clean = {"prompt": "a", "completion": "b", "notes": None, "tags": [], "label": True}
    assert re.search(rf"2 row\(s\), first at \S*a.jsonl:2: .*{remark}", read(clean, row, row)[1])
    assert read(clean)[1] == ""


def test_a_short_message_that_is_left_out_is_not_mistaken_for_other_text(read):
    row = {"messages": [turn("system", "a"), turn("user", "a"), turn("assistant", "a")]}
    assert "leaves out text of a system message" in read(row, chat_template=TEMPLATES["no system"])[1]


@pytest.mark.parametrize(
    "history", [[["Hi", "Hello"]], '[["Hi", "Hello"]]', [turn("user", "Hi"), turn("gpt", "Hello")]]
)
def test_history_comes_before_the_request(read, history):
    texts, warnings = read({"instruction": "And?", "output": "Bye", "history": history})
    turns = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "And?"), turn("assistant", "Bye")]
    assert (texts, warnings) == read({"messages": turns})


def test_a_part_may_call_its_text_value(read):
    parts = [turn(role, [{"type": "text", "value": text}]) for role, text in (("user", "a"), ("assistant", "b"))]
    assert read({"messages": parts}) == read({"prompt": "a", "completion": "b"})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"images": ["cat.png"]}, 'has "images", but only text'),
        ({"audio": {"path": "a.wav"}}, 'has "audio", but only text'),
        ({"label": False}, "a response to avoid"),
        ({"prompt": [turn("user", [{"type": "image_url", "image_url": "a"}])]}, 'a part of type "image_url"'),
        ({"prompt": [turn("user", "a", images=["a"])]}, 'message 1 has "images"'),
    ],
)
def test_rows_that_would_teach_the_wrong_thing_are_refused(read, more, message):
    with pytest.raises(UserError, match=rf"a\.jsonl:2: .*{message}"):
        read({"prompt": "a", "completion": "b", "images": []}, {"prompt": "a", "completion": "b"} | more)


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
@pytest.mark.parametrize("answer", ["the", "語", "7"])
def test_every_token_after_the_generation_prompt_is_trained(read, kind, answer):
    read({"prompt": "Say it", "completion": answer}, kind=kind)
    (sample,) = read.samples
    template = make_tokenizer(kind).chat_template or opening.template_for(make_tokenizer(kind), options_for("sft"))
    settings = {"chat_template": template, "add_generation_prompt": True, "return_dict": False}
    assert sample["trained"].index(True) == len(oracle(kind).apply_chat_template([turn("user", "Say it")], **settings))


def test_special_tokens_in_text_are_reported_shown_apart_and_read_if_asked(tmp_path, caplog):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "<|begin_of_text|>ab<|end_of_text|>"}, {"text": "c"}] * 3)
    tokenizer = make_tokenizer("bytes")
    (sample,) = preview(open_training(options_for("text", path), None, tokenizer, 40, 0, {}), tokenizer, 1)["samples"]
    assert sample["spelled_out"] == [17, 36]  # between the real BOS and the real EOS
    assert "3 row(s)" in caplog.text and "--data.parse_special_tokens" in caplog.text
    caplog.clear()
    assert tokens_of(options_for("text", path, parse_special_tokens=True)) == [BOS, *b"ab", EOS, BOS, *b"c", EOS] * 3
    assert "letters" not in caplog.text


def test_a_column_that_a_stream_shows_late_is_reported_when_it_is_met(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(opening, "_SURVEYED_DOCUMENTS", 2)
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a", "id": 1}] * 4 + [{"text": "a", "title": "b"}] * 2)
    take(feed_of(options_for("text", path)), 2)
    assert re.search(r'first 2 documents(?s:.*)2 row\(s\).*"id"(?s:.*)a.jsonl:5: the column "title"', caplog.text)
    assert caplog.text.count('"title"') == 1


@pytest.mark.parametrize(
    ("name", "kind"), [("a.jsonl.bak", "JSON Lines"), ("a.txt", "JSON Lines"), ("a.csv.1", "a table")]
)
def test_rows_that_are_taken_for_text_get_a_warning(tmp_path, caplog, name, kind):
    (tmp_path / name).write_text('{"text": "a"}\n' if "JSON" in kind else "text\na\n")
    tokens_of(options_for("text", tmp_path / name))
    assert f"looks like {kind}" in caplog.text


def test_wide_text_that_nothing_marks_as_such_gets_a_warning(tmp_path, caplog):
    (tmp_path / "a.txt").write_bytes("Привет, мир".encode("utf-16-le"))
    tokens_of(options_for("text", tmp_path))
    assert "may not be text in UTF-8" in caplog.text


def random_chat(draw):
    """A row, and for each word in it the names of which a warning must have one if that word is not in the tokens."""
    words = {}

    def text(*names):
        new = [f"w{len(words) + index}x" for index in range(draw.randint(1, 3))]
        words.update(dict.fromkeys(new, names))
        return draw.choice([" ", "\n", '"', " </think> "]).join(new) + draw.choice(["", " ", "<|im_end|>"])

    def extras():
        keys = draw.sample(["reasoning_content", "name", "notes", "Mood", "value"], draw.choice([0, 0, 1, 2]))
        nested = ("notes", "Mood")
        return {
            key: {"a": [text(f'"{key}"')]} if key in nested and draw.random() < 0.5 else text(f'"{key}"')
            for key in keys
        }

    def message(role):
        names = f"a {role} message", "from a response" if role == "assistant" else "follows the last response"
        if draw.random() < 0.7:
            content = text(*names)
        else:
            content = [{"type": "text", draw.choice(["text", "value"]): text(*names)} for _ in range(2)]
            content[1] |= {"hint": text('"hint"')} if draw.random() < 0.5 else {}
        return turn(role, content, **extras())

    roles = ["system"] * draw.randint(0, 1) + ["user", "assistant"] * draw.randint(1, 3)
    messages = list(map(message, roles))
    if len(roles) > 3 and draw.random() < 0.5:
        messages[-3]["train"] = False
    columns = draw.sample(["system", "input", "history", "source"], draw.randint(0, 2))
    return {"messages": messages} | {column: text(f'"{column}"', "a system message") for column in columns}, words


def test_no_piece_of_text_vanishes_unreported(read):
    outcomes = set()
    for seed in range(400):
        draw = random.Random(seed)
        (row, words), name = random_chat(draw), draw.choice(list(TEMPLATES))
        texts, warnings = read(row, chat_template=TEMPLATES[name], samples=3)  # a response may get its own example
        lost = {names for word, names in words.items() if word not in "".join(texts)}
        for names in lost:
            assert any(name in warnings for name in names), (seed, name, names, json.dumps(row), warnings)
        is_whole = not lost and "<|im_end|>" not in json.dumps(row)
        assert not (is_whole and warnings and "</think>" not in json.dumps(row)), (
            seed,
            name,
            "a false alarm",
            warnings,
        )
        outcomes.add((bool(lost), bool(warnings)))
    assert outcomes >= {(True, True), (False, False)}

import contextlib
import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.data_fixtures import make_tokenizer, options_for, write_rows
from tests.support.rows import EXPECTED, JSON_LINES, PAIRS, ROWS, examples_in, texts_in
from torchtitan_ext.data.opening import open_training
from torchtitan_ext.data.storage import records
from torchtitan_ext.errors import UserError

GOOD_LINE = '{"prompt": "a", "completion": "b"}\n'
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def as_csv(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows(
        [rows[0], *(map(row.get, rows[0]) for row in rows)]
    )
    return file.getvalue()


def turns(keys, roles, pair):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(roles, pair, strict=True)]


SAVED_FORMS = {
    "clean.jsonl": JSON_LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSON_LINES,
    "wrapped.json": json.dumps({"data": ROWS}),
    "no_suffix": JSON_LINES,
    "blank_lines.jsonl": "\n" + JSON_LINES.replace("\n", "\n \n"),
    "concatenated.jsonl": JSON_LINES.replace("\n", "\n\ufeff", 1),
    "null_input.jsonl": JSON_LINES.replace('"input": ""', '"input": null'),
    "nan_input.jsonl": JSON_LINES.replace('"input": ""', '"input": NaN'),
    "no_input.jsonl": JSON_LINES.replace('"input": "", ', ""),
    "number.jsonl": JSON_LINES.replace('"2.50"', "2.50"),
    "capitals.JSONL": JSON_LINES.replace("instruction", "Instruction").replace("output", "OUTPUT"),
    "clean.csv": as_csv(ROWS),
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "declared.csv": "sep=;\n" + as_csv(ROWS, delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    "spreadsheet.csv": "\n" + as_csv(ROWS, lineterminator=",,\n").replace("input", " Input ") + ",,,,\n\n",
    "concatenated.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, name, monkeypatch):
    monkeypatch.setattr(records, "_READ_CHARS", 16)  # so that reads end inside rows
    text, path = SAVED_FORMS[name], tmp_path / name
    windows = text.replace("\n", "\r\n")
    for content in (text.encode(), windows.encode("utf-8-sig"), windows.encode("utf-16"), gzip.compress(text.encode())):
        path.write_bytes(content)
        assert texts_in(path) == EXPECTED


LAYOUTS = {
    "prompt": lambda pair: {"prompt": pair[0], "completion": pair[1], "id": 7},
    "openai": lambda pair: {"messages": turns(("role", "content"), ("user", "assistant"), pair)},
    "parts": lambda pair: {
        "messages": turns(("Role", "Content"), ("User", "Assistant"), [[{"type": "text", "text": t}] for t in pair])
    },
    "sharegpt": lambda pair: {"conversations": turns(("from", "value"), ("human", "gpt"), pair)},
    "in_a_cell": lambda pair: {"messages": json.dumps(turns(("role", "content"), ("user", "assistant"), pair))},
    "prompt_turns": lambda pair: {
        "prompt": [{"role": "user", "content": pair[0]}],
        "completion": [{"role": "assistant", "content": pair[1]}],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_recognised_in_json_and_parquet(tmp_path, layout):
    rows = list(map(LAYOUTS[layout], PAIRS))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert texts_in(write_rows(tmp_path / "a.jsonl", rows)) == texts_in(tmp_path / "a.parquet") == EXPECTED


def test_other_column_names_are_mapped(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"Frage": q, "input": a, "output": "no"} for q, a in PAIRS])
    assert texts_in(path, columns=["prompt=Frage", "completion=input"]) == EXPECTED
    with pytest.raises(UserError, match=r'names "Antwort", but the columns are "frage", "input"'):
        texts_in(path, columns=["prompt=Frage", "completion=Antwort"])


def test_a_system_column_is_used_and_a_response_of_weight_zero_is_not_trained(tmp_path):
    messages = turns(("role", "content"), ("user", "assistant") * 2, "abcd")
    messages[1]["weight"] = 0
    path = write_rows(tmp_path / "a.jsonl", [{"system": "Rules", "messages": messages}])
    run = examples_in(path)[0]
    assert run.tokens[run.trained].tolist() == [ord("d"), 257]
    assert texts_in(path)[0].startswith("### System:\nRules\n")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD_LINE + '\n{"prompt": "a",\n' + GOOD_LINE, r"a\.jsonl:3: this row is not valid JSON"),
        ("a.jsonl", GOOD_LINE + '{"prompt": "a"}', r'a\.jsonl:2: expected the columns.*found "prompt".*data\.columns'),
        ("a.jsonl", GOOD_LINE + '{"prompt": "a", "completion": ["b"]}', r':2: "completion" must be a JSON list'),
        ("a.jsonl", GOOD_LINE + r'{"prompt": "\ud83d", "completion": "b"}', ":2: .*half of a character"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}', ':1: message 1 has the role "narrator"'),
        (
            "a.jsonl",
            '{"messages": [{"role": "assistant", "tool_calls": [1]}]}',
            ":1: message 1 has a tool call that is no JSON object",
        ),
        ("a.jsonl", '{"messages": "hello"}', "must be a JSON list of messages"),
        ("a.jsonl", '{"text": "a"}', 'training.dataset = "text"'),
        ("a.jsonl", '{"prompt": ' + "[" * 500_000, "nested too deeply"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a", "b": ' + "[" * 99 + "]" * 99 + "}]}", "too deeply"),
        ("a.jsonl", "", "There are no rows"),
        ("a.json", f"[\n{GOOD_LINE},\n 5]", r"a\.json:4: found '5\]'"),
        ("a.json", f"[\n{GOOD_LINE},", "cut short"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', r"a\.csv:4: this row has 3 cell"),
        ("a.csv", 'prompt,completion\n\na,"b\nc,d\n', r"a\.csv:3: this row is not valid CSV"),
        ("a.csv", "prompt,Prompt,completion\n", 'two columns are called "prompt"'),
        ("a.csv", "PK\x03\x04", "save it as CSV"),
        ("a.parquet", "prompt,completion\n", "as Parquet"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        examples_in(tmp_path / name)


@pytest.mark.parametrize(("name", "start"), [("a.jsonl", GOOD_LINE + '{"prompt": "'), ("a.csv", "prompt,completion\n")])
def test_a_huge_row_is_refused_without_reading_it(tmp_path, name, start):
    (tmp_path / name).write_text(start + "x" * 30_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r":2: this row is longer than 1,000,000 .*data\.max_row_chars"):
            examples_in(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_any_file_gives_a_result_or_a_user_error(tmp_path):
    keys = st.sampled_from(["prompt", "completion", "input", "messages", "role", "content", "text", "type", "weight"])
    leaves = st.none() | st.booleans() | st.floats() | st.text(max_size=5) | st.sampled_from(["user", "assistant"])
    values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=4))
    damaged = st.builds(
        lambda form, at, junk: form.encode()[:at] + junk + form.encode()[at + 1 :],
        st.sampled_from(list(SAVED_FORMS.values())),
        st.integers(0, 150),
        st.binary(max_size=3),
    )
    files = st.binary() | damaged | st.dictionaries(keys, values).map(lambda row: json.dumps(row).encode())

    @seeded
    @given(files)
    def survives(content):
        for name in ("a.json", "a.csv", "a.parquet", "a.txt"):
            (tmp_path / name).write_bytes(content)
            for dataset in ("sft", "text"):
                with contextlib.suppress(UserError):
                    order = open_training(
                        options_for(dataset, tmp_path / name), None, make_tokenizer("bytes"), 99, 0, {}
                    )
                    assert any(run.trained[1:].any() for row in order.one_pass() for run in row)

    survives()


def test_any_text_comes_back_from_csv_and_json(tmp_path):
    cells = st.text(st.sampled_from('ab ,;|"\n\t\\{}é'), min_size=1).filter(str.strip)

    @seeded
    @given(st.lists(st.fixed_dictionaries({"prompt": cells, "completion": cells}), min_size=1), st.sampled_from(",;\t"))
    def round_trip(rows, delimiter):
        (tmp_path / "a.csv").write_text(as_csv(rows, delimiter=delimiter))
        for path in (tmp_path / "a.csv", write_rows(tmp_path / "a.jsonl", rows)):
            assert [record.fields for record in records.read_records(path, 10_000)] == rows

    round_trip()


def test_the_row_that_a_template_refuses_is_named_among_many(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": f"row {n}", "completion": "b"} for n in range(1, 301)])
    refusing = "{{ raise_exception('not that') if messages[0].content == 'row 280' }}"
    with pytest.raises(UserError, match=r"a\.jsonl:280: the chat template refuses.*not that"):
        examples_in(path, chat_template=refusing + "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")

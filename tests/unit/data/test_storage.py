"""The same rows give the same examples from every storage format, or a warning says what the format has lost."""

import json
import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from tests.support.data_fixtures import make_tokenizer, options_for, write_rows
from tests.support.random_chats import VALUES, random_chat
from torchtitan_ext.data.opening import open_training
from torchtitan_ext.data.storage import tables

BYTES = make_tokenizer("bytes")
LOSSES = {tables.PADDED, tables.ONE_ORDER, tables.WholeFloat.remark, tables.Reformatted.remark}


def as_json_text(rows):
    return pd.DataFrame(rows).map(json.dumps)


def with_json_type(rows):
    features = datasets.Features({name: datasets.List(datasets.Json()) for name in rows[0]})
    return datasets.Dataset.from_list(rows, features)


def through_arrows_parser(rows, path):
    pq.write_table(pyarrow.json.read_json(write_rows(path.with_suffix(".source"), rows)), path)


# These can hold any JSON, and the next have one type for each column.
EXACT = {
    "pandas.jsonl": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="records", lines=True),
    "pandas.json": lambda rows, path: pd.DataFrame(rows).to_json(path),
    "text.csv": lambda rows, path: as_json_text(rows).to_csv(path, index=False),
    "printed.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path, index=False),
    "text.parquet": lambda rows, path: as_json_text(rows).to_parquet(path),
    "json_type.parquet": lambda rows, path: with_json_type(rows).to_parquet(path),
    "json_type_on_disk": lambda rows, path: with_json_type(rows).save_to_disk(path),
}
TYPED = {
    "pandas.parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "pyarrow.parquet": lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
    "parsed.parquet": through_arrows_parser,
    "datasets.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "datasets_on_disk": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path),
    "datasets.jsonl": lambda rows, path: datasets.Dataset.from_list(rows).to_json(path),
}


def read(path, dataset="sft"):
    """The text of each example, and the count of each warning."""
    examples = open_training(options_for(dataset, path), None, BYTES, 8000, 0, {}).examples
    runs = (run for index in range(len(examples)) for run in examples.runs(index))
    return [(BYTES.decode(run.tokens.tolist()), run.trained.tolist()) for run in runs], examples.tally.account.rows


def random_rows(seed):
    """With few kinds of argument, so that some tables lose nothing."""
    draw = random.Random(seed)
    names = draw.sample(list(VALUES), draw.choice([1, 1, 2, 4, 8]))
    return [random_chat(100 * seed + number, names) for number in range(draw.randint(1, 4))]


def meaning(text):
    """Its lines, with JSON as values in which no null, no order of keys and no spelling of a number or a time shows."""

    def plain(pairs):
        times = {key: pd.Timestamp(value) for key, value in pairs if key == "when" and isinstance(value, str)}
        return {key: value for key, value in pairs if value is not None} | times

    return [json.loads(line, object_pairs_hook=plain) if line.startswith("{") else line for line in text.split("\n")]


@pytest.mark.parametrize("name", EXACT)
def test_a_format_that_holds_json_gives_the_same_tokens(tmp_path, name):
    rows = list(map(random_chat, range(30)))
    EXACT[name](rows, tmp_path / name)
    assert read(tmp_path / name) == (read(write_rows(tmp_path / "plain.jsonl", rows))[0], {})


@pytest.mark.parametrize("name", TYPED)
def test_a_table_gives_the_same_tokens_or_names_its_loss_and_invents_nothing(tmp_path, name):
    outcomes = set()
    for seed in (*range(12), 100):  # in the last, every argument is null
        rows, path = random_rows(seed), tmp_path / f"{seed}{name}"
        TYPED[name](rows, path)
        (expected, _), (found, warnings) = read(write_rows(tmp_path / "plain.jsonl", rows)), read(path)
        differing = sum(ours != theirs for ours, theirs in zip(found, expected, strict=True))
        assert warnings.keys() <= LOSSES, seed
        assert sum(warnings.values()) >= differing, seed
        assert [meaning(text) for text, _ in found] == [meaning(text) for text, _ in expected], seed
        outcomes.add(bool(differing))
    assert outcomes == {True, False}


@pytest.mark.parametrize("name", ["calls.parquet", "calls.jsonl"])
def test_a_call_has_neither_the_arguments_nor_the_number_type_of_another_tool(tmp_path, name):
    def row(name, **arguments):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
        return {"messages": [{"role": "user", "content": "Go."}, call]}

    rows = [row("order", amount=4, item="nails"), row("pour", amount=0.25, liquid="oil")]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "calls.parquet")
    write_rows(tmp_path / "calls.jsonl", table.to_pylist())
    found, warnings = read(tmp_path / name)
    assert found == read(write_rows(tmp_path / "plain.jsonl", rows))[0]
    assert warnings == {tables.PADDED: 2, tables.WholeFloat.remark: 1}


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("dataset", ["sft", "preference"])
def test_a_table_of_plain_chats_in_several_layouts_loses_nothing(tmp_path, dataset, suffix):
    asked = {"role": "user", "content": "?"}
    good, bad = ({"role": "assistant", "content": text} for text in "ab")
    thought = good | {"reasoning_content": "Hm."}
    rows = {
        "sft": [
            {"messages": [asked, good | {"weight": 0}, asked, thought]},
            {"messages": [asked, good]},
            {"prompt": "?", "completion": "c"},
            {"instruction": "?", "output": "d"},
            {"conversations": [{"from": "human", "value": "?"}, {"from": "gpt", "value": "e"}]},
        ],
        "preference": [
            {"prompt": [asked], "chosen": [thought], "rejected": [bad]},
            {"messages": [asked, good], "rejected_response": "c"},
            {"messages": [asked, good], "rejected_messages": [asked, bad]},
            {"input": {"messages": [asked]}, "preferred_output": [good], "non_preferred_output": [bad]},
        ],
    }[dataset]
    path = tmp_path / f"chats.{suffix}"
    getattr(pd.DataFrame(rows), f"to_{suffix}")(path, index=False)
    assert read(path, dataset) == (read(write_rows(tmp_path / "a.jsonl", rows), dataset)[0], {})


def test_an_answer_that_looks_like_printed_messages_is_trained_as_written(tmp_path):
    answer = repr([{"role": "user", "content": "Hi"}])
    ((text, _),), warnings = read(write_rows(tmp_path / "a.jsonl", [{"prompt": "In Python?", "completion": answer}]))
    assert answer in text and len(warnings) == 1


def test_a_list_of_schemas_that_are_each_json_text_is_escaped_once(tmp_path):
    rows = list(map(random_chat, range(3)))
    texts = [{name: list(map(json.dumps, items)) for name, items in row.items()} for row in rows]
    pd.DataFrame(texts).to_parquet(tmp_path / "texts.parquet")
    assert read(tmp_path / "texts.parquet") == (read(write_rows(tmp_path / "plain.jsonl", rows))[0], {})

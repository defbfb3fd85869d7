import json

import pytest

from tests.support.data_fixtures import write_rows
from torchtitan_ext.cli import main
from torchtitan_ext.config.sections.data import DataOptions, ValidationOptions


@pytest.fixture
def run(tmp_path, capsys):
    """Runs a command on an empty config, and returns its status and output."""
    (tmp_path / "run.toml").write_text("")

    def run(command, *flags):
        status = main([command, str(tmp_path / "run.toml"), *map(str, flags)])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def sft_flags(tmp_path):
    pairs = [("Hi [b]", "Hello\x1b"), ("a", "b" * 99), ("a", None)]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    return "--training.dataset", "sft", "--training.dataset_path", path, "--training.seq_len", 64


def test_trained_tokens_are_marked(run, sft_flags):
    status, out, _ = run("data", *sft_flags)
    assert status == 0
    assert "### User:\nHi [b]\n\n### Assistant:\n[[Hello\\x1b<|end_of_text|>]]\n" in out
    assert "3 read, 1 cut, 1 dropped" in out and "a.jsonl:3" in out


def test_json_has_the_figures_and_nothing_else(run, sft_flags):
    report = json.loads(run("data", *sft_flags, "--json", "--examples", 1)[1])
    assert [report[key] for key in ("rows", "examples", "cut", "dropped", "sequences")] == [3, 2, 1, 1, 2]
    assert report["packing_efficiency"] == (42 + 64) / 128
    assert [(b["max_tokens"], b["rows"]) for b in report["length_histogram"]] == [(64, 1), (128, 0), (256, 1)]
    (sample,) = report["samples"]
    assert [t for t, on in zip(sample["token_ids"], sample["trained"], strict=True) if on] == [*b"Hello\x1b", 257]


def test_text_is_shown_as_windows(run, tmp_path):
    (tmp_path / "a.txt").write_text("one two three")
    flags = "--training.dataset", "text", "--training.dataset_path", tmp_path / "a.txt", "--training.seq_len", 7
    assert "<|begin_of_text|>[[one two]]" in run("data", *flags)[1]


SUMS = """
from torchtitan_ext.extension import Extension

class Sums(Extension):
    def datasets(self):
        return {"sums": lambda path: ({"prompt": f"{n} + {n}", "completion": 2 * n} for n in range(1000))}
"""


def test_the_data_set_of_an_extension_is_shown_and_split(run, tmp_path, monkeypatch):
    (tmp_path / "made_up_sums.py").write_text(SUMS)
    monkeypatch.syspath_prepend(tmp_path)
    flags = "--job.extensions", "made_up_sums:Sums", "--training.dataset", "sums"
    report = json.loads(run("data", *flags, "--validation.enable", "--json")[1])
    assert 1000 - report["examples"] == report["validation"]["examples"] == pytest.approx(50, abs=2)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--training.dataset sft", 1, "training.dataset_path"),
        ("--training.dataset_path a.txt", 1, "--training.dataset text"),
        ("--data.columns question=prompt", 1, "prompt=question"),
        ("--validation.enable --validation.dataset sft", 1, "validation.dataset_path"),
        ("--validation.steps 0", 1, "validation.steps"),
        ("--validation.dataset_path a.txt", 0, "no effect without --validation.enable"),
        ("--data.packing false", 0, "no effect on text"),
        ("--training.dataset c4 --validation.dataset c4_validation --validation.steps 1200", 0, ""),
    ],
)
def test_options_are_reviewed(run, flags, status, message):
    got_status, _, errors = run("config", *flags.split())
    assert got_status == status and message in errors


@pytest.mark.parametrize(
    ("training", "validation", "expected"),
    [
        (("builtin", None), {}, None),
        (("builtin", None), {"dataset_path": "b"}, ("text", "b", "train")),
        (("sft", "a"), {"dataset": "sft"}, None),
        (("sft", "a"), {"dataset_path": "b"}, ("sft", "b", "train")),
        (("sft", "a/b"), {"hub_split": "test"}, ("sft", "a/b", "test")),
        (("c4", None), {}, ("c4_validation", None, "train")),
        (("text", "a"), {"dataset": "c4_validation"}, ("c4_validation", None, "train")),
    ],
)
def test_where_held_out_data_comes_from(training, validation, expected):
    own = ValidationOptions(**validation).held_out(DataOptions(dataset=training[0], dataset_path=training[1]))
    assert (own and (own.dataset, own.dataset_path, own.hub_split)) == expected


def test_check_reads_every_row_of_a_text(run, tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": "a row " * 30}] * 3000 + [{"text": "a", "id": 1}])
    flags = "--training.dataset", "text", "--training.dataset_path", path
    _, _, errors = run("data", *flags, "--check")
    assert "All 3,001 documents" in errors and 'a.jsonl:3001: the column "id"' in errors
    path.write_text(path.read_text() + "{oops")
    assert run("data", *flags)[0] == 0
    assert "a.jsonl:3002: this row is not valid JSON" in run("data", *flags, "--check")[2]


def test_a_token_that_is_spelled_out_looks_unlike_the_real_one(run, tmp_path):
    (tmp_path / "a.txt").write_text("<|end_of_text|>")
    flags = "--training.dataset", "text", "--training.dataset_path", tmp_path / "a.txt", "--training.seq_len", 16
    assert "<|begin_of_text|>[[<\\|end_of_text|><|end_of_text|>]]" in run("data", *flags)[1]

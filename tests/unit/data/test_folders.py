"""Which files are read, and the forms in which other tools leave them."""

import json
import logging
import sys

import pytest

from tests.support.data_fixtures import make_tokenizer, options_for, write_rows
from tests.support.ranks import on_ranks
from tests.support.rows import EXPECTED, JSON_LINES, ROWS, texts_in
from tests.support.runs import logged, run
from torchtitan_ext.config.sections.data import ValidationOptions
from torchtitan_ext.data.opening import open_held_out, open_training
from torchtitan_ext.data.storage.files import zstd
from torchtitan_ext.errors import UserError


def answers_in(folder, validation=None, opener=open_training):
    examples = opener(options_for("sft", folder), validation, make_tokenizer("bytes"), 500, 0, {}).examples
    return {
        bytes(run.tokens[run.trained][:-1].tolist()).decode() for run in map(examples.__getitem__, range(len(examples)))
    }


def fill(folder, *names):
    """Each file's answer is its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / name, [{"prompt": "Which?", "completion": name}])
    return folder


def test_every_file_is_read_or_named(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    folder = fill(
        tmp_path / "data", "a.jsonl", "sub/b.json", "c.jsonl.lz4", "notes.txt", ".d.jsonl", "README.md", ".git/e.json"
    )
    (folder / "linked").symlink_to(fill(tmp_path / "elsewhere", "f.jsonl"))
    assert answers_in(folder) == {"a.jsonl", "sub/b.json"}
    warnings, notes = (
        " ".join(r.getMessage() for r in caplog.records if r.levelname == level) for level in ("WARNING", "INFO")
    )
    assert all(name in warnings for name in ("c.jsonl.lz4, notes.txt (2 in all)", ".d.jsonl", "linked"))
    assert "a.jsonl, sub/b.json" in notes and "README.md" in notes and "README" not in warnings


def test_zstd_loads_in_any_number_of_frames_and_is_not_cut_short_in_silence(tmp_path):
    frames = b"".join(zstd.compress(line.encode()) for line in JSON_LINES.splitlines(keepends=True))
    (tmp_path / "a.jsonl.zst").write_bytes(frames)
    assert texts_in(tmp_path) == EXPECTED
    (tmp_path / "a.jsonl.zst").write_bytes(frames[:-5])
    with pytest.raises(UserError, match="cut short"):
        texts_in(tmp_path)


@pytest.mark.parametrize("held_out", ["test.jsonl", "Validation-00001.json", "dev/0.jsonl", "my_val.jsonl"])
def test_a_held_out_split_beside_the_training_one_is_not_trained_on(tmp_path, caplog, held_out):
    folder = fill(tmp_path / "data", "train/0.jsonl", "latest.jsonl", held_out)
    assert answers_in(folder) == {"train/0.jsonl", "latest.jsonl"}
    assert f"passing over {held_out}" in caplog.text
    assert held_out in answers_in(folder / "**/*.json*") and "is trained on too" in caplog.text
    validation = ValidationOptions(enable=True, dataset_path=str(folder))
    assert "train/0.jsonl" not in answers_in(folder, validation, open_held_out)
    assert answers_in(fill(tmp_path / "alone", held_out)) == {held_out}


def test_the_validation_file_is_not_trained_on_with_its_folder(tmp_path):
    validation = ValidationOptions(enable=True, dataset_path=str(tmp_path / "b.jsonl"))
    assert answers_in(fill(tmp_path, "a.jsonl", "b.jsonl"), validation) == {"a.jsonl"}


def test_what_datasets_saves_to_disk_loads(tmp_path):
    import datasets

    rows = datasets.Dataset.from_list(ROWS)
    rows.save_to_disk(tmp_path / "one")
    datasets.load_from_disk(tmp_path / "one").map(lambda row: {"output": "a cached other answer"})
    datasets.DatasetDict(train=rows, test=rows).save_to_disk(tmp_path / "splits")
    assert len(list(tmp_path.glob("one/*.arrow"))) == 2
    assert texts_in(tmp_path / "one") == texts_in(tmp_path / "splits") == EXPECTED


@pytest.mark.parametrize("orient", ["columns", "index", "records"])
def test_what_pandas_saves_loads(tmp_path, orient):
    import pandas

    pandas.DataFrame(ROWS, index=[7, 3]).to_json(tmp_path / "a.json", orient=orient)
    assert texts_in(tmp_path / "a.json", max_row_chars=100) == EXPECTED


def test_a_row_that_only_begins_like_a_table_is_a_row(tmp_path):
    assert texts_in(write_rows(tmp_path / "a.jsonl", [{"votes": {"0": 1}} | row for row in ROWS])) == EXPECTED


def test_a_cell_under_no_name_is_an_error_or_is_named(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("prompt,completion,,\nHi,Hello,,\nPets?,Cats, and dogs,\n")
    with pytest.raises(UserError, match=r"a\.csv:3: this row has 3 cell\(s\), but the header.* has 2"):
        texts_in(tmp_path)
    (tmp_path / "a.csv").write_text(",prompt,completion\n0,Hi,Hello\n")  # as pandas writes its index
    assert len(texts_in(tmp_path)) == 1 and 'the column "unnamed 1" is not read' in caplog.text


def _stop_and_resume(data, dump_folder):
    values = {"training.dataset": "text", "training.dataset_path": str(data), "training.steps": 2}
    run(dump_folder, values, stop_after=1)
    run(dump_folder, values)


@pytest.mark.parametrize("inside", ["runs/first", "."])
def test_a_dump_folder_in_the_data_folder_is_not_data(tmp_path, inside):
    (tmp_path / "a.txt").write_text("some text " * 200)
    on_ranks(1, _stop_and_resume, tmp_path, tmp_path / inside)
    assert logged(tmp_path / inside, "step") == [1, 2]


def test_a_package_that_is_broken_is_not_called_missing(tmp_path, monkeypatch):
    (tmp_path / "datasets.py").write_text("import a_dependency_of_it")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "datasets", raising=False)
    with pytest.raises(UserError, match=r"installed but fails to import: .*a_dependency_of_it"):
        texts_in("some/rows")


def test_a_key_that_a_row_has_twice_is_named(tmp_path, caplog):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b"})[:-1] + ', "completion": "c"}')
    assert answers_in(tmp_path) == {"c"} and "completion (repeated)" in caplog.text

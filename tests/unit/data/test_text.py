import gzip
import json
import random
import shutil
import sys
import tracemalloc
from itertools import count

import pytest

from tests.support.data_fixtures import (
    PROSE,
    TOKENIZER_KINDS,
    contents,
    feed_of,
    make_tokenizer,
    options_for,
    take,
    write_rows,
)
from tests.support.text_windows import BOS, EOS, tokens_of
from torchtitan_ext.config.sections.data import ValidationOptions
from torchtitan_ext.data import datasets as our_datasets
from torchtitan_ext.data.batch import IGNORED_LABEL
from torchtitan_ext.data.feed import open_validation
from torchtitan_ext.data.opening import open_held_out
from torchtitan_ext.data.text import corpus, windows
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer
from torchtitan_ext.errors import UserError

DOCUMENTS = [PROSE[:700], "naïve 日本語", PROSE[700:1500]]


def stream_of(documents):
    return [token for document in documents for token in (BOS, *document.encode(), EOS)]


def windows_of(batches):
    inputs, labels, _ = contents(*batches)
    assert all(row[1:] == shifted[:-1] for row, shifted in zip(inputs, labels, strict=True))
    return [[*row, shifted[-1]] for row, shifted in zip(inputs, labels, strict=True)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "corpus/b").mkdir(parents=True)
    (tmp_path / "corpus/a.txt").write_text(DOCUMENTS[0])
    rows = "".join(json.dumps({"text": text}) + "\n" for text in ("", *DOCUMENTS[1:]))
    (tmp_path / "corpus/b/rows.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    (tmp_path / "corpus/README.md").write_text("not data")
    (tmp_path / "corpus/._a.txt").write_bytes(b"\x00\x05\x16\xff")
    return tmp_path / "corpus"


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 200)
    monkeypatch.setattr(windows, "_CHARS_PER_CALL", 400)
    monkeypatch.setattr(windows, "SHUFFLE_BLOCK_TOKENS", 500)


def test_steps_are_runs_of_windows_over_the_documents_epoch_after_epoch(folder):
    batches = take(feed_of(options_for("text", folder)), 10)
    stream = stream_of(DOCUMENTS * 3)
    assert windows_of(batches) == [stream[start : start + 65] for start in range(0, 60 * 65, 65)]
    assert {(batch.positions, batch.trained_tokens) for batch in batches} == {(None, 6 * 64)}


def test_a_text_shorter_than_a_window_repeats(tmp_path):
    (tmp_path / "a.txt").write_text("abc")
    assert windows_of(take(feed_of(options_for("text", tmp_path)), 1))[0] == stream_of(["abc"] * 13)


def test_a_glob_takes_only_its_matches(folder):
    assert tokens_of(options_for("text", folder / "**/*.gz")) == stream_of(DOCUMENTS[1:])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_from_windows_reads_as_clean_text(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes("naïve\r\nline two\r\n".encode(encoding))
    assert tokens_of(options_for("text", tmp_path)) == stream_of(["naïve\nline two\n"])


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
@pytest.mark.usefixtures("small_pieces")
def test_a_file_tokenized_in_pieces_gives_the_ids_of_the_whole(tmp_path, kind):
    bits = ["日本語。", "1234567", "  ", "\n\n", "it's", "'ll", "e\u0301", "🙂", ".\n", "the", " ", "_", "x" * 300]
    text = PROSE + "".join(random.Random(0).choices(bits, k=2000))
    (tmp_path / "a.txt").write_text(text)
    tokenizer = make_tokenizer(kind)
    bos = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
    assert tokens_of(options_for("text", tmp_path), kind) == [*bos, *tokenizer.encode(text), tokenizer.eos_id]


@pytest.mark.usefixtures("small_pieces")
def test_an_endless_word_is_cut_without_losing_text(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "LONGEST_WORD_CHARS", 500)
    (tmp_path / "a.txt").write_text("tnl" * 2000)
    assert make_tokenizer("llama3").decode(tokens_of(options_for("text", tmp_path), "llama3")[1:-1]) == "tnl" * 2000


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_a_large_file_is_never_held_in_memory(tmp_path, suffix):
    with (tmp_path / f"large{suffix}").open("w") as file:
        file.writelines([json.dumps({"text": PROSE}) + "\n"] * 700)
    tokenizer = make_tokenizer("bytes")
    tracemalloc.start()
    try:
        (read,) = corpus.piece_readers(our_datasets.find_dataset(options_for("text", tmp_path), {}), tokenizer)
        chars = sum(len(piece.text) for piece in read())
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert chars > 20_000_000 and peak_bytes < 3_000_000


@pytest.mark.usefixtures("small_pieces")
def test_resuming_does_not_tokenize_what_came_before(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text(PROSE)
    first = feed_of(options_for("text", tmp_path))
    take(first, 70)
    state, expected = first.state_dict(), contents(first.next_batch())
    texts, encode_many = [], Tokenizer.encode_many
    monkeypatch.setattr(Tokenizer, "encode_many", lambda self, new: texts.extend(new) or encode_many(self, new))
    resumed = feed_of(options_for("text", tmp_path))
    resumed.load_state_dict(state)
    assert contents(resumed.next_batch()) == expected
    assert 0 < sum(map(len, texts)) < len(PROSE) / 10


@pytest.mark.usefixtures("small_pieces")
def test_shuffling_reorders_an_epochs_windows_by_the_seed(tmp_path):
    (tmp_path / "a.txt").write_bytes(PROSE.encode("ascii", "ignore")[: 65 * 30 - 2])

    def two_epochs(**settings):
        feed = feed_of(options_for("text", tmp_path, shuffle="seed" in settings), **settings)
        assert feed.steps_for_epochs(1) == 5
        return windows_of(take(feed, 5)), windows_of(take(feed, 5))

    (in_order, _), (first, second) = two_epochs(), two_epochs(seed=1)
    assert sorted(first) == sorted(second) == sorted(in_order)
    assert in_order != first != second
    assert two_epochs(seed=1)[0] == first != two_epochs(seed=2)[0]


def test_the_identity_survives_a_move_but_not_an_edit(folder, tmp_path):
    before = feed_of(options_for("text", folder)).identity()
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert feed_of(options_for("text", moved)).identity() == before
    (moved / "a.txt").write_text(DOCUMENTS[0].replace("e", "o", 1))
    after = feed_of(options_for("text", moved)).identity()
    assert [key for key in before if before[key] != after[key]] == ["the data's fingerprint"]


@pytest.mark.parametrize("ratio", [0.05, 0.6])
@pytest.mark.usefixtures("small_pieces")
def test_a_split_holds_out_the_head_of_the_text(folder, ratio):
    options, validation = options_for("text", folder), ValidationOptions(enable=True, split_ratio=ratio)
    held_out = tokens_of(options, validation=validation, opener=open_held_out)
    assert held_out + tokens_of(options, validation=validation) == stream_of(DOCUMENTS)
    assert len(held_out) / len(stream_of(DOCUMENTS)) == pytest.approx(ratio, abs=0.02)


def test_held_out_text_is_padded_so_that_every_rank_has_as_many_batches(folder):
    validation = ValidationOptions(enable=True, dataset_path=str(folder / "a.txt"))
    shape = {"seq_len": 99, "local_batch_size": 2, "ranks": 3, "seed": 0}
    by_rank = [
        list(open_validation(validation, options_for("builtin"), make_tokenizer("bytes"), rank=rank, **shape))
        for rank in range(3)
    ]
    steps = list(zip(*by_rank, strict=True))
    labels = [label for step in steps for row in contents(*step)[1] for label in row if label != IGNORED_LABEL]
    assert labels == [token for index, token in enumerate(stream_of(DOCUMENTS[:1])) if index % 100]
    assert len(steps) == 2 and sum(batch.trained_tokens for batch in by_rank[2]) == len(labels)


def test_c4_test_without_a_path_is_the_builtin_text_with_a_notice(caplog):
    assert contents(*take(feed_of(options_for("c4_test")), 2)) == contents(*take(feed_of(options_for("builtin")), 2))
    assert "built-in text" in caplog.text


def test_a_clone_of_c4_is_read_by_split(tmp_path):
    (tmp_path / "en").mkdir()
    for split in ("train", "validation"):
        (tmp_path / f"en/c4-{split}.00000-of-00001.json.gz").write_bytes(
            gzip.compress(b'{"text": "%s"}' % split.encode())
        )
    assert tokens_of(options_for("c4", tmp_path)) == stream_of(["train"])
    assert tokens_of(options_for("c4_validation", tmp_path)) == stream_of(["validation"])


@pytest.fixture
def local_hub(tmp_path, monkeypatch):
    """Every hub name is looked up in a folder, by the real `datasets`."""
    import datasets

    load_dataset = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, config, **settings: load_dataset(
            str(tmp_path / name / (config or "")), cache_dir=str(tmp_path / "cache"), **settings
        ),
    )
    return tmp_path


def test_c4_is_streamed_file_by_file_and_resumes(local_hub):
    (local_hub / "allenai/c4/en").mkdir(parents=True)
    for index, text in enumerate(DOCUMENTS):
        write_rows(local_hub / f"allenai/c4/en/train-{index}.jsonl", [{"text": text}])
    write_rows(local_hub / "allenai/c4/en/validation.jsonl", [{"text": "held out"}])
    options = options_for("c4")
    assert tokens_of(options) == stream_of(DOCUMENTS)
    assert tokens_of(options, validation=ValidationOptions(enable=True), opener=open_held_out) == stream_of(
        ["held out"]
    )
    feed, resumed = feed_of(options), feed_of(options)
    take(feed, 3)
    resumed.load_state_dict(feed.state_dict())
    assert contents(*take(resumed, 3)) == contents(*take(feed, 3))
    with pytest.raises(UserError, match=r"Set training\.steps"):
        feed.steps_for_epochs(1)


def test_hub_chats_equal_the_same_rows_in_a_file(local_hub):
    (local_hub / "someone/chats").mkdir(parents=True)
    path = write_rows(local_hub / "someone/chats/train.jsonl", [{"prompt": "2+2?", "completion": 4}])
    assert feed_of(options_for("sft", "someone/chats")).identity() == feed_of(options_for("sft", path)).identity()
    with pytest.raises(UserError, match=r"(?s)someone/chats.*data\.hub_split"):
        feed_of(options_for("sft", "someone/chats", hub_split="test"))


def test_a_hub_data_set_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match=r"pip install datasets"):
        feed_of(options_for("c4"))


def test_an_outside_data_set_of_documents_may_be_endless():
    datasets = {"numbers": lambda path: (f"{path} {number}" for number in count()), "list": lambda path: DOCUMENTS}
    feed = feed_of(options_for("numbers", "No."), datasets=datasets)
    assert windows_of(take(feed, 1))[0] == stream_of(f"No. {number}" for number in range(20))[:65]
    with pytest.raises(UserError, match="is a stream"):
        feed.steps_for_epochs(1)
    assert feed_of(options_for("list"), datasets=datasets).steps_for_epochs(2) == 8
    with pytest.raises(UserError, match=r'Did you mean "numbers"\?.*builtin'):
        feed_of(options_for("nubmers"), datasets=datasets)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "There is no text"),
        ("a.txt", b"one\ntwo\ncaf\xe9\n", r"a\.txt:3: this is not valid UTF-8"),
        ("a.txt.gz", gzip.compress(PROSE.encode())[:-99], "damaged or cut short"),
        ("a.jsonl", b'\n{"body": "x"}', r'a\.jsonl:2: expected a column "text", but found "body".*data\.columns'),
        ("a.pdf", b"", "has no file that ends in .txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_text_is_found_when_the_feed_opens(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        feed_of(options_for("text", tmp_path))


def test_a_mistyped_file_is_not_looked_for_on_the_hub(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UserError, match="There is no file at"):
        feed_of(options_for("text", "dta/train.jsonl"))

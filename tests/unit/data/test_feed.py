import json
import random
import re

import pytest
import torch
import torch.nn.functional as F

from tests.support.data_fixtures import PROSE, contents, feed_of, make_tokenizer, options_for, take, write_rows
from torchtitan_ext.config.sections.data import ValidationOptions
from torchtitan_ext.data.batch import IGNORED_LABEL
from torchtitan_ext.data.feed import open_validation
from torchtitan_ext.data.text import corpus, windows
from torchtitan_ext.data.tuning.packing import pack
from torchtitan_ext.errors import UserError
from torchtitan_ext.models.args import ModelArgs
from torchtitan_ext.models.llama.model import Llama

ROWS = [{"prompt": "?" * (1 + number * 7 % 23), "completion": f"#{number};"} for number in range(61)]


@pytest.fixture
def chats(tmp_path):
    return write_rows(tmp_path / "chats.jsonl", ROWS)


def answers_in(batches):
    trained = [label for row in contents(*batches)[1] for label in row if label != IGNORED_LABEL]
    text = make_tokenizer("bytes").decode(trained)
    assert re.fullmatch(r"(#\d+;<\|end_of_text\|>)*", text)
    return [int(number) for number in re.findall(r"\d+", text)]


@pytest.mark.parametrize("dataset", ["text", "sft"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_resuming_at_every_step_on_other_ranks_gives_the_unbroken_run(tmp_path, monkeypatch, dataset, shuffle):
    monkeypatch.setattr(corpus, "PIECE_CHARS", 200)
    monkeypatch.setattr(windows, "SHUFFLE_BLOCK_TOKENS", 1300)
    for part in range(3):
        rows = [{**row, "text": PROSE[part * 99 :][: index**3 // 9]} for index, row in enumerate(ROWS[part::3])]
        write_rows(tmp_path / f"{part}.jsonl", rows[::2] if dataset == "text" else rows)
    options = options_for(dataset, tmp_path, shuffle=shuffle)
    unbroken = feed_of(options, seq_len=128)
    state = unbroken.state_dict()
    for step in range(unbroken.steps_for_epochs(2.5)):
        ranks = (2, 3, 1)[step % 3]
        feeds = [feed_of(options, seq_len=128, rank=rank, ranks=ranks) for rank in range(ranks)]
        for feed in feeds:
            feed.load_state_dict(json.loads(json.dumps(state)))
        shares, whole = [feed.next_batch() for feed in feeds], unbroken.next_batch()
        assert contents(*shares) == contents(whole)
        assert {share.trained_tokens for share in shares} == {int((whole.labels != IGNORED_LABEL).sum())}
        state = feeds[0].state_dict()
        assert all(feed.state_dict() == state and feed.identity() == unbroken.identity() for feed in feeds)
    assert state["epoch"] == 2


@pytest.mark.parametrize("packing", [False, True])
def test_each_epoch_has_every_example_once_in_an_order_of_its_own(chats, packing):
    def epochs(seed, **settings):
        feed = feed_of(options_for("sft", chats, packing=packing, **settings), seq_len=128, seed=seed)
        first = feed.steps_for_epochs(1)
        return answers_in(take(feed, first)), answers_in(take(feed, feed.steps_for_epochs(2) - first))

    first, second = epochs(seed=0)
    assert epochs(seed=0, shuffle=False) == (sorted(first), sorted(second)) == (list(range(61)), list(range(61)))
    assert second != first == epochs(seed=0)[0] != epochs(seed=1)[0]


def test_a_part_of_an_epoch_is_rounded_up(chats):
    feed = feed_of(options_for("sft", chats, packing=False), global_batch_size=2, seq_len=128)
    assert [feed.steps_for_epochs(epochs) for epochs in (0.001, 0.5, 1, 3)] == [1, 16, 31, 93]


def test_packed_equals_unpacked_in_loss_and_gradients(chats):
    torch.manual_seed(0)
    model = Llama(ModelArgs(dim=32, n_layers=2, n_heads=4, n_kv_heads=2, head_dim=8, ffn_dim=48, vocab_size=258))

    def loss_and_gradients(packing, rows):
        batch = feed_of(options_for("sft", chats, packing=packing), seq_len=160, global_batch_size=rows).next_batch()
        assert sorted(answers_in([batch])) == list(range(61)) and (batch.positions is not None) == packing
        logits = model(batch.inputs, batch.positions)
        loss = F.cross_entropy(logits.flatten(0, 1), batch.labels.flatten(), reduction="sum") / batch.trained_tokens
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(loss_and_gradients(True, 24), loss_and_gradients(False, 61), rtol=1e-5, atol=1e-6)


def test_packing_wastes_little():
    generator = random.Random(0)
    sizes = [min(2048, 20 + int(generator.lognormvariate(5.5, 0.9))) for _ in range(20_000)]
    rows = pack(range(len(sizes)), sizes, 2048, open_rows=64)
    assert sorted(example for row in rows for example in row) == list(range(len(sizes)))
    assert max(sum(sizes[example] for example in row) for row in rows) <= 2048
    assert sum(sizes) / (len(rows) * 2048) > 0.98


def test_cut_and_dropped_rows_are_counted(tmp_path, caplog):
    pairs = [("a", "fits"), ("a", "b" * 99), ("a" * 99, "b"), ("a", None), ("", "b"), ("a", "b" * 35)]
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    # The template takes 29 of the 65 tokens, so the last row just fits, and the second loses its stop token.
    assert feed_of(options_for("sft", path)).next_batch().trained_tokens == 5 + 36 + 36
    for part in ("1 cut", "fills the sequence", "a.jsonl:3", "no response", "a.jsonl:4", "no prompt", "a.jsonl:5"):
        assert part in caplog.text
    assert feed_of(options_for("sft", path, long_examples="drop")).next_batch().trained_tokens == 5 + 36
    with pytest.raises(UserError, match=r"No token .* would be trained.*Raise training\.seq_len"):
        feed_of(options_for("sft", path), seq_len=16)


def test_a_row_that_the_template_refuses_is_named(tmp_path):
    messages = [{"role": role, "content": "a"} for role in ("user", "user", "assistant")]
    path = write_rows(tmp_path / "a.jsonl", [ROWS[0], {"messages": messages}])
    with pytest.raises(UserError, match=r"a\.jsonl:2: the chat template refuses .*turns must alternate"):
        feed_of(options_for("sft", path), "llama2")


def held_out_of(validation, options, **settings):
    shape = {"seq_len": 100, "local_batch_size": 1, "rank": 0, "ranks": 1, "seed": 0} | settings
    return open_validation(validation, options, make_tokenizer("bytes"), **shape)


def test_a_split_is_held_out_of_training_whatever_the_ranks(chats):
    options, validation = options_for("sft", chats), ValidationOptions(enable=True, split_ratio=0.2)
    feed = feed_of(options, seq_len=128, validation=validation)
    trained = answers_in(take(feed, feed.steps_for_epochs(1)))
    by_rank = [held_out_of(validation, options, rank=rank, ranks=3) for rank in range(3)]
    held_out = answers_in([batch for step in zip(*by_rank, strict=True) for batch in step])
    assert sorted(trained + held_out) == list(range(61)) and len(held_out) in (12, 13)
    assert held_out == answers_in(held_out_of(validation, options))
    assert contents(*by_rank[0]) == contents(*by_rank[0])


def test_a_second_file_leaves_the_training_data_whole(chats, tmp_path):
    second = write_rows(tmp_path / "second.jsonl", ROWS[5:9])
    options = options_for("sft", chats, packing=False)
    validation = ValidationOptions(enable=True, dataset_path=str(second), steps=3)
    assert answers_in(held_out_of(validation, options)) == [5, 6, 7]
    assert feed_of(options, validation=validation).identity() == feed_of(options).identity()


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ({"seed": 1}, "debug.seed"),
        ({"seq_len": 256}, "training.seq_len"),
        ({"kind": "llama3"}, "the tokenizer's fingerprint"),
        ({"validation": ValidationOptions(enable=True)}, "the share of the data held out"),
        ({"shuffle": False}, "data.shuffle"),
        ({"packing": False}, "data.packing"),
        ({"chat_template": "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"}, "the data's fingerprint"),
    ],
)
def test_the_identity_shows_what_changed(chats, change, key):
    options = options_for("sft", chats)
    before = feed_of(options).identity()
    is_option = change.keys() <= type(options).model_fields.keys()
    after = (feed_of(options.model_copy(update=change)) if is_option else feed_of(options, **change)).identity()
    assert before[key] != after[key]


def test_an_outside_data_set_of_conversations_is_trained_like_a_file(chats):
    def conversations(path):
        for row in ROWS:
            yield [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]

    datasets = {"turns": conversations, "rows": lambda path: ROWS, "mixed": lambda path: [ROWS[0], "text"]}
    expected = contents(*take(feed_of(options_for("sft", chats)), 3))
    for name in ("turns", "rows"):
        assert contents(*take(feed_of(options_for(name), datasets=datasets), 3)) == expected
    with pytest.raises(UserError, match='"mixed", item 2: this is a str'):
        feed_of(options_for("mixed"), datasets=datasets)


def test_a_hub_split_of_a_local_file_is_refused_rather_than_validating_on_the_training_data(chats):
    with pytest.raises(UserError, match=r"validation\.dataset_path"):
        held_out_of(ValidationOptions(enable=True, hub_split="test"), options_for("sft", chats))

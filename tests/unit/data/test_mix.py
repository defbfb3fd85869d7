import json

import pytest

from tests.support.data_fixtures import contents, feed_of, take, write_rows
from torchtitan_ext.cli import main
from torchtitan_ext.config.load import load_config
from torchtitan_ext.errors import UserError
from torchtitan_ext.extensions import BUILT_IN

MIX = """
[training]
seq_len = 64
steps = 10
local_batch_size = 6

[[data.mix]]
dataset = "sft"
path = "FOLDER/chats.jsonl"
weight = 3

[[data.mix]]
dataset = "text"
path = "FOLDER/digits.txt"
name = "numbers"
"""


@pytest.fixture
def config_file(tmp_path):
    write_rows(tmp_path / "chats.jsonl", [{"prompt": "?", "completion": letter * 20} for letter in "bcdfghjkl"])
    (tmp_path / "digits.txt").write_text("".join(map(str, range(1000, 1320))))
    (tmp_path / "mix.toml").write_text(MIX.replace("FOLDER", str(tmp_path)))
    return tmp_path / "mix.toml"


def test_each_part_keeps_its_own_order_and_has_its_share_of_every_stretch(config_file):
    data = load_config(config_file).data
    inputs, labels, _ = contents(*take(feed_of(data), 6))
    is_chat = [-100 in row for row in labels]
    assert all(sum(is_chat[start : start + 4]) == 3 for start in range(0, 36, 4))
    for part, flag in zip(data.parts.values(), (True, False), strict=True):
        own = [row for row, each in zip(inputs, is_chat, strict=True) if each == flag]
        assert own == contents(*take(feed_of(part, global_batch_size=1), len(own)))[0]


def test_it_resumes_from_one_position_on_another_number_of_ranks(config_file):
    data = load_config(config_file).data
    whole = feed_of(data)
    take(whole, 3)
    ranks = [feed_of(data, rank=rank, ranks=3) for rank in range(3)]
    for feed in ranks:
        feed.load_state_dict(json.loads(json.dumps(whole.state_dict())))
    for _ in range(4):
        assert contents(*(feed.next_batch() for feed in ranks)) == contents(whole.next_batch())


def test_the_preview_has_each_share_and_how_often_it_repeats(config_file, capsys):
    assert main(["data", str(config_file), "--json"]) == 0
    parts = json.loads(capsys.readouterr().out)["mix"]
    assert [(each["name"], each["share"], each["passes"]) for each in parts] == [
        ("chats", 0.75, 45 / 9),
        ("numbers", 0.25, 15 / 20),
    ]
    assert main(["data", str(config_file)]) == 0
    assert "75.0%  chats: 5.00 passes" in capsys.readouterr().out


def test_the_effective_config_reads_back(config_file, tmp_path, capsys):
    flags = ["--data.chat_template_kwargs.enable_thinking", "false", "--optimizer.groups", '[{"match": ["*"]}]']
    config = load_config(config_file, flags, BUILT_IN)
    assert config.data.chat_template_kwargs == {"enable_thinking": False}
    for form in ([], ["--json"]):
        assert main(["config", str(config_file), *flags, *form]) == 0
        (tmp_path / "again").write_text(capsys.readouterr().out)
        assert load_config(tmp_path / "again", [], BUILT_IN).flat() == config.flat()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('name = "numbers"', "weight = -1", "in table 2, weight must be greater than or equal to 0, not -1"),
        ("weight = 3", "wieght = 3", 'table 1 has the unknown key "wieght"; it takes dataset, path, weight'),
        ("weight = 3", 'weight = "lots"', "in table 1, weight must be a number"),
        ("3\n\n[[data.mix]]", "0\n\n[[data.mix]]\nweight = 0", "every weight is 0"),
        ('dataset = "text"', "", "table 2 must say what its path holds"),
        ('"sft"', '"preference"', "mixes only with its own kind"),
    ],
)
def test_a_bad_mix_is_named_with_its_line(config_file, old, new, message):
    config_file.write_text(config_file.read_text().replace(old, new))
    with pytest.raises(UserError, match=rf"mix\.toml:7: data\.mix: .*{message}"):
        load_config(config_file)

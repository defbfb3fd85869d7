"""Input past a limit is refused, under caps on memory and CPU time that following it would break."""

import resource
import subprocess
import sys
import tracemalloc

import pytest

from tests.support.data_fixtures import make_tokenizer, options_for, write_rows
from torchtitan_ext.config.load import load_config
from torchtitan_ext.data.chats.format import ChatFormat
from torchtitan_ext.data.opening import open_training
from torchtitan_ext.data.rows.messages import Message
from torchtitan_ext.errors import UserError


def capped(folder, *words):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**29, 2**29))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, "-m", "torchtitan_ext", *words]
    return subprocess.run(command, cwd=folder, preexec_fn=cap, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("train --training.global_batch_size 3000000000", "1048576"),
        ("train --training.local_batch_size 1000000 --training.gradient_accumulation_steps 1000000", "1,048,576"),
        ("train --training.global_batch_size 1000000 --training.seq_len 8192", "1,073,741,824"),
        ("train --training.epochs 1e12", "100000"),
        ("train --nproc 5000", "256"),
        ("data --training.seq_len 900000000", "4194304"),
        ("data --examples 900000000", "10,000"),
        ("plan --model.n_layers 900000", "2048"),
        ("plan --model.vocab_size 900000000000", "16777216"),
    ],
)
def test_a_size_past_its_limit(tmp_path, words, limit):
    result = capped(tmp_path, *words.split())
    assert result.returncode == 1 and limit in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("text", "status"),
    [
        ("[job]\ndescription = '''\n" + "a line\n" * 50_000 + "'''\n", 0),
        ("[job]\nignore_keys = [\n" + "'a.b',  # ]\n" * 50_000 + "]\n", 0),
        ("[job]\nignore_keys = [\n" + "'a.b',\n" * 50_000, 1),
        ('[job]\ndescription = "' + '\\"' * 200_000, 1),
        ("".join(f"key{number} = 1\n" for number in range(30_000)), 1),
    ],
    ids=["text", "list", "open list", "open text", "unknown keys"],
)
def test_a_long_config_takes_linear_time(tmp_path, text, status):
    (tmp_path / "long.toml").write_text(text)
    result = capped(tmp_path, "config", "long.toml")
    assert result.returncode == status and len(result.stderr) < 10_000 and "Traceback" not in result.stderr


def test_each_setting_keeps_its_line_after_values_of_several(tmp_path):
    text = '[job]\ndescription = """a \\"""\n[b]\n""""\nignore_keys = [\n  "]", # [\n]\n\ndevise = 1\n'
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(UserError, match=r"a\.toml:9: job\.devise: unknown key"):
        load_config(tmp_path / "a.toml")


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "runs for more than 2 s"),
        ("{{ messages[0].content * 10**9 }}", "far more text"),
        ("{{ messages[0].content.ljust(10**10) }}", "far more text"),
        ("{{ messages[0].content | center(1000000) }}", "far more text"),
        (
            "{% set n = namespace(a=['x']) %}{% for i in range(60) %}{% set n.a = [n.a, n.a] %}{% endfor %}{{ n.a }}",
            "text|runs",
        ),
        ("{{ " + "[" * 900 + "]" * 900 + " }}", "nested too deeply"),
        ("{% if x %}" * 150 + "{% endif %}" * 150, "nested too deeply"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_template_cannot_take_the_machine(program, message):
    tokenizer, chat = make_tokenizer("bytes"), [Message("user", "a"), Message("assistant", "b", trained=True)]
    usual = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    with pytest.raises(UserError, match=message):
        ChatFormat(tokenizer, program + usual).render(chat)
    assert ChatFormat(tokenizer, usual).render(chat).text == "a<|end_of_text|>b<|end_of_text|>"


def test_long_rows_are_tokenized_a_few_at_a_time(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b" * 50_000}] * 40)
    calls, encode = [], ChatFormat.encode
    monkeypatch.setattr(ChatFormat, "encode", lambda self, rows: calls.append(len(rows)) or encode(self, rows))
    open_training(options_for("sft", path), None, make_tokenizer("bytes"), 64, 0, {})
    assert max(calls) == 6


def test_a_row_of_many_turns_takes_linear_memory(tmp_path):
    turns = [{"role": role, "content": "<|end_of_text|>"} for role in ("user", "assistant")] * 4000
    path = write_rows(tmp_path / "a.jsonl", [{"messages": turns}])
    tracemalloc.start()
    try:
        open_training(options_for("sft", path), None, make_tokenizer("bytes"), 64, 0, {})
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()

"""Each response is trained once, after the prompt that transformers would give the model for it."""

import numpy as np
import pytest

from tests.support.chat_oracle import oracle
from tests.support.data_fixtures import make_tokenizer, options_for, write_rows
from tests.support.random_chats import CHANGING_TEMPLATES, random_chat
from torchtitan_ext.data.opening import open_training

TOKENIZER = make_tokenizer("chatml")


def trained_after(path, dataset, template, seq_len=4000, **options):
    """Each trained stretch as text, with the ids before it; and the tally."""
    options = options_for(dataset, path, chat_template=template, **options)
    examples, found = open_training(options, None, TOKENIZER, seq_len, 0, {}).examples, []
    for run in (run for index in range(len(examples)) for run in examples.runs(index)):
        edges = np.flatnonzero(np.diff(run.trained, prepend=False, append=False)).reshape(-1, 2)
        found += [
            (run.tokens[:start].tolist(), TOKENIZER.decode(run.tokens[start:end].tolist())) for start, end in edges
        ]
    return sorted(found), examples.tally


def as_in_inference(messages, tools, template):
    """The prompt for the last message, and that message as the template writes it while it is the last."""
    apply, given = oracle("chatml").apply_chat_template, {"tools": tools, "chat_template": template}
    response = apply(messages, tokenize=False, **given).rpartition("<|im_start|>assistant\n")[2]
    return apply(messages[:-1], add_generation_prompt=True, return_dict=False, **given), response.removesuffix("\n")


@pytest.mark.parametrize("name", CHANGING_TEMPLATES)
def test_each_response_of_a_random_chat_follows_its_prompt(tmp_path, name):
    rows, template = list(map(random_chat, range(20))), CHANGING_TEMPLATES[name]
    found, tally = trained_after(write_rows(tmp_path / "a.jsonl", rows), "sft", template)
    expected = [
        as_in_inference(row["messages"][: turn + 1], row["tools"], template)
        for row in rows
        for turn, message in enumerate(row["messages"])
        if message["role"] == "assistant"
    ]
    assert found == sorted(expected)
    assert bool(tally.split) == (name != "changes nothing")


@pytest.mark.parametrize("name", CHANGING_TEMPLATES)
def test_each_side_of_a_random_pair_follows_its_prompt(tmp_path, name):
    chats, template = list(map(random_chat, range(20, 28))), CHANGING_TEMPLATES[name]
    worse = {"role": "assistant", "content": "No."}
    rows = [
        {"tools": chat["tools"], "prompt": chat["messages"][:-1], "chosen": chat["messages"][-1:], "rejected": [worse]}
        for chat in chats
    ]
    expected = [
        as_in_inference(row["prompt"] + row[side], row["tools"], template)
        for row in rows
        for side in ("chosen", "rejected")
    ]
    assert trained_after(write_rows(tmp_path / "a.jsonl", rows), "preference", template)[0] == sorted(expected)


def test_a_side_that_would_have_to_be_cut_in_two_is_named(tmp_path):
    asked, said = {"role": "user", "content": "Sky?"}, {"role": "assistant", "content": "Blue."}
    row = {"prompt": [asked], "chosen": [said, asked, said], "rejected": "Red.", "tools": random_chat(0)["tools"]}
    template = CHANGING_TEMPLATES["tools at the last question"]
    (remark,) = trained_after(write_rows(tmp_path / "a.jsonl", [row]), "preference", template)[1].account.rows
    assert "after another prompt than inference gives" in remark


def test_the_responses_that_fit_of_a_very_long_chat_follow_their_prompts(tmp_path):
    template, tools = CHANGING_TEMPLATES["tools at the last question"], random_chat(0)["tools"]
    messages = [{"role": role, "content": str(n)} for n in range(400) for role in ("user", "assistant")]
    path = write_rows(tmp_path / "a.jsonl", [{"messages": messages, "tools": tools}])
    found, tally = trained_after(path, "sft", template, seq_len=800, long_examples="drop")
    expected = [as_in_inference(messages[:end], tools, template) for end in range(2, 100, 2)]
    fitting = [(prompt, text) for prompt, text in expected if len(prompt) + len(TOKENIZER.encode(text[:-10])) < 801]
    assert 10 < len(fitting) < len(expected) and found == sorted(fitting) and tally.cut == 1


@pytest.mark.parametrize(
    ("before_response", "content", "trained", "is_warned"),
    [
        ("<think></think>", "Blue.", "</think>Blue.", False),
        ("", "<think>\nHm.</think>Blue.", "Hm.</think>Blue.", False),
        ("", "Blue.", "Blue.", True),
    ],
)
def test_a_thought_that_the_prompt_opens_is_closed_or_warned_of(tmp_path, before_response, content, trained, is_warned):
    template = "{% for m in messages %}{{ m.role }}:{{ BEFORE if m.role == 'assistant' else '' }}{{ m.content }}"
    template += "<|im_end|>{% endfor %}{{ 'assistant:<think>\n' if add_generation_prompt else '' }}"
    template = template.replace("BEFORE", repr(before_response))
    path = write_rows(tmp_path / "a.jsonl", [{"prompt": "Sky?", "completion": content}])
    ((prompt, response),), tally = trained_after(path, "sft", template)
    assert (TOKENIZER.decode(prompt), response) == ("user:Sky?<|im_end|>assistant:<think>\n", f"{trained}<|im_end|>")
    assert ['ends in "<think>"' in remark for remark in tally.account.rows] == [True] * is_warned

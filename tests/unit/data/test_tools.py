"""Tool calls and reasoning: transformers' ids, and which of them are trained."""

import json
from datetime import datetime
from itertools import groupby
from pathlib import Path
from unittest.mock import Mock

import pytest

from tests.support.chat_oracle import oracle
from tests.support.data_fixtures import CHATML_TEMPLATE, make_tokenizer, options_for, write_rows
from torchtitan_ext.data.chats.omissions import BAD_TOOL_NAME, CALLS_NOT_SHOWN
from torchtitan_ext.data.chats.templates import NAMED_TEMPLATES
from torchtitan_ext.data.opening import open_training
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.errors import UserError

# Shows reasoning only after the last question, and groups the results of parallel calls in one user turn.
FORGETFUL = r"""
{%- set last = namespace(question=0) %}
{%- for m in messages if m.role == 'user' %}{% set last.question = m %}{% endfor %}
{%- set seen = namespace(last=false) %}
{%- if tools %}{{ '<|im_start|>system\n' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
    {%- if m is sameas last.question %}{% set seen.last = true %}{% endif %}
    {%- if m.role == 'tool' %}
        {{- ('' if loop.previtem.role == 'tool' else '<|im_start|>user') ~ '\n<result>' ~ m.content ~ '</result>' }}
        {{- '' if loop.nextitem and loop.nextitem.role == 'tool' else '<|im_end|>\n' }}
    {%- else %}
        {{- '<|im_start|>' ~ m.role ~ '\n' }}
        {%- if m.role == 'assistant' and seen.last and (m.reasoning_content or loop.last) %}
            {{- '<think>' ~ (m.reasoning_content or '') ~ '</think>' }}
        {%- endif %}
        {{- m.content }}
        {%- for call in m.tool_calls or [] %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
        {{- '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think></think>' if enable_thinking is false else '') }}
{%- endif %}"""
# A call takes the place of the text and has a stop token of its own. A result is quoted, and the system message moves.
TERSE = r"""
{%- for m in messages if m.role != 'system' %}
    {%- if m.role == 'user' %}
        {{- '[Q]' ~ (messages[0].content if loop.last and messages[0].role == 'system' else '') }}
        {{- m.content | trim ~ (tools | map(attribute='function.name') | join if loop.first else '') ~ '[A]' }}
    {%- elif m.role == 'tool' %}{{ '[R]' ~ m.content | tojson ~ '[A]' }}
    {%- elif m.tool_calls %}{{ m.tool_calls | map(attribute='function') | list | tojson ~ '<|endoftext|>' }}
    {%- else %}{{ m.content ~ '<|im_end|>' }}{% endif %}
{%- endfor %}"""

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "minimum": 1.5}}}]
OSLO, LIMA = ({"name": "weather", "arguments": {"city": city, "days": 2}} for city in ("Oslo", "Límá"))


def calling(*functions, content="", **more):
    calls = [{"id": f"call{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


AGENT = [
    said("system", "Be brief."),
    said("user", "Oslo and Lima? "),
    calling(OSLO, LIMA),
    said("tool", "snow", tool_call_id="call0"),
    said("tool", "", tool_call_id="call1"),
    said("assistant", "Snow, and unknown."),
    said("user", "Try again."),
    calling(LIMA),
    said("tool", "sun", name="weather"),
    said("assistant", "Sun."),
]


def read(tmp_path, row, template, tokenizer=None, **options):
    """Each example's ids with its trained stretches, and the remarks."""
    tokenizer = tokenizer or make_tokenizer("chatml")
    options = options_for("sft", write_rows(tmp_path / "a.jsonl", [row]), chat_template=template, **options)
    examples = open_training(options, None, tokenizer, 2000, 0, {}).examples

    def stretches(run):
        groups = groupby(zip(run.tokens.tolist(), run.trained, strict=True), lambda pair: pair[1])
        return [tokenizer.decode([token for token, _ in group]) for is_trained, group in groups if is_trained]

    runs = [examples[index] for index in range(len(examples))]
    return [(run.tokens.tolist(), stretches(run)) for run in runs], list(examples.tally.account.rows)


def ids_of(messages, template, **variables):
    return oracle("chatml").apply_chat_template(messages, chat_template=template, return_dict=False, **variables)


def text(value):
    return json.dumps(value, ensure_ascii=False)


@pytest.mark.parametrize(
    ("template", "both", "one", "last"),
    [
        (
            FORGETFUL,
            f"<call>{text(OSLO)}</call><call>{text(LIMA)}</call><|im_end|>",
            f"<call>{text(LIMA)}</call><|im_end|>",
            "<think></think>Sun.<|im_end|>",
        ),
        (TERSE, f"{text([OSLO, LIMA])}<|endoftext|>", f"{text([LIMA])}<|endoftext|>", "Sun.<|im_end|>"),
        (
            NAMED_TEMPLATES["chatml"],
            f"<tool_call>\n{text(OSLO)}\n</tool_call>\n<tool_call>\n{text(LIMA)}\n</tool_call><|im_end|>",
            f"<tool_call>\n{text(LIMA)}\n</tool_call><|im_end|>",
            "Sun.<|im_end|>",
        ),
    ],
    ids=["forgetful", "terse", "chatml"],
)
def test_calls_are_trained_and_their_results_are_not(tmp_path, template, both, one, last):
    messages = AGENT[template == TERSE :]  # a system message that moves gives several examples
    row = {"messages": messages, "tools": TOOLS}
    ((ids, trained),), remarks = read(tmp_path, row, template)
    assert ids == ids_of(messages, template, tools=TOOLS)
    assert trained == [both, "Snow, and unknown.<|im_end|>", one, last]
    assert not remarks
    assert read(tmp_path, row, template, train_on="last_turn")[0] == [(ids, [one, last])]


def test_every_spelling_gives_the_same_tokens(tmp_path):
    question, answer = said("user", "Oslo?"), said("assistant", "Snow.")
    usual = {"messages": [question, calling(OSLO), said("tool", '{"sky": 2}'), answer], "tools": TOOLS}
    as_text = {"name": "weather", "arguments": json.dumps(OSLO["arguments"], separators=(",", ":"))}
    turns = {"human": "Oslo?", "function_call": json.dumps(OSLO), "observation": '{"sky": 2}', "gpt": "Snow."}
    legacy = {"role": "assistant", "function_call": as_text}
    others = [
        {"messages": [question, calling(as_text, content=None), said("tool", {"sky": 2}), answer], "tools": TOOLS},
        {"messages": [question, legacy, said("function", '{"sky": 2}'), answer], "functions": TOOLS},
        {"conversations": [{"from": who, "value": what} for who, what in turns.items()], "tools": json.dumps(TOOLS)},
        {"messages": json.dumps([{"tool_calls": None} | each for each in usual["messages"]]), "tools": TOOLS},
    ]
    for row in others:
        assert read(tmp_path, row, FORGETFUL) == (read(tmp_path, usual, FORGETFUL)[0], []), row


def test_reasoning_that_a_later_turn_hides_is_trained_in_an_example_that_ends_there(tmp_path):
    chat = [
        said("user", "One?"),
        calling(OSLO, content="Wait.", reasoning_content="a"),
        said("tool", "snow"),
        said("assistant", "1", reasoning_content="b"),
        said("user", "Two?"),
        said("assistant", "2", reasoning_content="c"),
        said("user", "Three?"),
        said("assistant", "3", reasoning_content="d"),
    ]
    first_turn = [f"<think>a</think>Wait.<call>{text(OSLO)}</call><|im_end|>", "<think>b</think>1<|im_end|>"]
    assert read(tmp_path, {"messages": chat}, FORGETFUL) == (
        [
            (ids_of(chat, FORGETFUL), ["<think>d</think>3<|im_end|>"]),
            (ids_of(chat[:6], FORGETFUL), ["<think>c</think>2<|im_end|>"]),
            (ids_of(chat[:4], FORGETFUL), first_turn),
        ],
        [],
    )
    assert len(read(tmp_path, {"messages": chat}, "chatml")[0]) == 1, "this template hides nothing"


def test_the_templates_variables_come_from_the_config_or_the_row(tmp_path, caplog):
    row, off = {"prompt": "One?", "completion": "1"}, {"enable_thinking": False}
    assert read(tmp_path, row, FORGETFUL)[0][0][1] == ["<think></think>1<|im_end|>"]
    assert read(tmp_path, row, FORGETFUL, chat_template_kwargs=off)[0][0][1] == ["1<|im_end|>"]
    assert read(tmp_path, row | {"chat_template_kwargs": off}, FORGETFUL)[0][0][1] == ["1<|im_end|>"]
    read(tmp_path, row, FORGETFUL, chat_template_kwargs={"enable_thought": False})
    assert "enable_thought has no effect" in caplog.text


@pytest.mark.parametrize("key", ["thinking", "reasoning"])
def test_reasoning_is_trained_under_its_other_names(tmp_path, key):
    messages = [AGENT[1], said("assistant", "Sun.", **{key: "Look up."})]
    ((ids, trained),), remarks = read(tmp_path, {"messages": messages}, FORGETFUL)
    assert ids == ids_of([AGENT[1], said("assistant", "Sun.", reasoning_content="Look up.")], FORGETFUL)
    assert trained == ["<think>Look up.</think>Sun.<|im_end|>"] and not remarks


@pytest.mark.parametrize("thinks", [True, False])
def test_smollm3s_own_template(tmp_path, hub_file, thinks, monkeypatch):
    from transformers import AutoTokenizer

    names = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
    (folder,) = {Path(hub_file("HuggingFaceTB/SmolLM3-3B", name)).parent for name in names}
    variables, row = {"enable_thinking": thinks}, {"messages": AGENT, "tools": TOOLS}
    ((ids, trained),), remarks = read(tmp_path, row, None, load_tokenizer(folder), chat_template_kwargs=variables)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: datetime(2024, 7, 26)))
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        AGENT, tools=TOOLS, return_dict=False, **variables
    )
    assert ids == theirs
    # It shows no `tool_calls`, and a turn that is left empty must not be taught.
    assert [each.strip() for each in trained] == ["Snow, and unknown.<|im_end|>", "Sun.<|im_end|>"]
    assert len(remarks) == 1 and "does not show tool calls" in remarks[0]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [AGENT[1], calling({"arguments": {}})]}, "message 2 has a tool call with no name"),
        ({"messages": [AGENT[1], calling({"name": "f", "arguments": "{x"})]}, 'the arguments of "f" are no JSON'),
        ({"messages": [AGENT[1], {"from": "function_call", "value": "f(1)"}]}, "tool call that is no JSON object"),
        ({"messages": [calling(OSLO) | {"role": "user"}]}, 'calls a tool, but its role is "user"'),
        ({"messages": AGENT, "tools": "weather"}, '"tools" must be a JSON list of objects'),
        ({"messages": AGENT, "chat_template_kwargs": {"messages": []}}, '"chat_template_kwargs" must be an object'),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"a\.jsonl:1: .*{message}"):
        read(tmp_path, row, FORGETFUL)


@pytest.mark.parametrize("name", ["wea\x1b[0mther", "wea\x00ther", "weather\n", "wea\\ther"])
@pytest.mark.parametrize(
    "template", ["chatml", TERSE, FORGETFUL.replace(" | tojson", "")], ids=["chatml", "terse", "without-tojson"]
)
def test_a_control_character_in_a_tools_name_is_not_blamed_on_the_template(tmp_path, name, template):
    messages = [AGENT[1], calling(OSLO | {"name": name}), said("tool", "sun"), AGENT[-1]]
    ((_, trained),), remarks = read(tmp_path, {"messages": messages, "tools": [{"name": name}]}, template)
    assert remarks == [BAD_TOOL_NAME]
    assert len(trained) == 1 and trained[0].endswith("Sun.<|im_end|>")


def test_a_row_that_is_dropped_for_a_tools_name_says_so(tmp_path, caplog):
    with pytest.raises(UserError, match=r"1 dropped: no response but a call of a tool whose name .*a\.jsonl:1"):
        read(tmp_path, {"messages": [AGENT[1], calling(OSLO | {"name": 'wea"ther'})]}, "chatml")
    assert BAD_TOOL_NAME in caplog.text and "template" not in caplog.text


def test_a_template_that_shows_no_calls_is_blamed_for_that(tmp_path):
    template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    assert CALLS_NOT_SHOWN in read(tmp_path, {"messages": AGENT[-4:]}, template, make_tokenizer("bytes"))[1]


def test_a_tool_may_be_named_by_a_number(tmp_path):
    ((_, trained),), remarks = read(tmp_path, {"messages": [AGENT[1], calling({"name": 7})]}, "chatml")
    assert trained == ['<tool_call>\n{"name": 7, "arguments": {}}\n</tool_call><|im_end|>'] and not remarks


def test_text_and_the_calls_that_follow_it_are_one_turn(tmp_path):
    results = [said("tool", "snow"), said("tool", "sun"), said("assistant", "Both.")]
    apart = [AGENT[1], said("assistant", "Wait."), *(said("tool_call", text(call)) for call in (OSLO, LIMA)), *results]
    ((ids, trained),), remarks = read(tmp_path, {"messages": apart}, FORGETFUL)
    assert ids == ids_of([AGENT[1], calling(OSLO, LIMA, content="Wait."), *results], FORGETFUL) and not remarks
    assert trained[0] == f"Wait.<call>{text(OSLO)}</call><call>{text(LIMA)}</call><|im_end|>"


def test_a_row_with_tools_takes_the_template_named_tool_use(tmp_path):
    from transformers import PreTrainedTokenizerFast

    templates = {"default": CHATML_TEMPLATE, "tool_use": FORGETFUL}
    theirs = PreTrainedTokenizerFast(tokenizer_object=make_tokenizer("chatml").pipeline, eos_token="<|endoftext|>")
    theirs.chat_template, messages = templates, [AGENT[1], AGENT[-1]]
    for in_files in (True, False):
        theirs.save_pretrained(tmp_path / str(in_files), save_jinja_files=in_files)
        for tools in (TOOLS, None):
            row, tokenizer = {"messages": messages, "tools": tools}, load_tokenizer(tmp_path / str(in_files))
            ((ids, _),), remarks = read(tmp_path, row, None, tokenizer)
            assert ids == theirs.apply_chat_template(messages, tools, return_dict=False) and not remarks


def test_tools_and_tags_that_a_row_has_written_out_are_shown_once(tmp_path):
    system, answer = said("system", f"Use <tools>{text(TOOLS)}</tools>"), said("assistant", "Both.")
    tagged = said("tool", "<result>\nsnow\n</result>\n<result>sun</result>")
    ((ids, _),), remarks = read(
        tmp_path, {"messages": [system, *AGENT[1:3], tagged, answer], "tools": TOOLS}, FORGETFUL
    )
    assert ids == ids_of([system, *AGENT[1:3], said("tool", "snow"), said("tool", "sun"), answer], FORGETFUL)
    assert not remarks


@pytest.mark.parametrize("tools", [TOOLS, [TOOLS[0]["function"]], [{"type": "function", **TOOLS[0]["function"]}]])
def test_a_schema_is_wrapped_or_bare_as_the_template_reads_it(tmp_path, tools):
    row, bare = {"messages": AGENT[1:], "tools": tools}, TERSE.replace("'function.name'", "'name'")
    for template in (TERSE, bare):
        ((ids, _),), remarks = read(tmp_path, row, template)
        assert ids == ids_of(AGENT[1:], TERSE, tools=TOOLS) and not remarks


@pytest.mark.parametrize(("kind", "suited"), [("chatml", "chatml"), ("llama3", "llama3"), ("llama2", "plain")])
def test_a_template_without_tools_is_to_be_replaced_by_the_one_that_suits_the_model(tmp_path, kind, suited):
    row = {"messages": [AGENT[1], AGENT[-1]], "tools": TOOLS}
    (remark,) = read(tmp_path, row, None, make_tokenizer(kind))[1]
    assert f"set data.chat_template to `{suited}`" in remark
    assert not read(tmp_path, row, suited, make_tokenizer(kind))[1]


def test_a_templates_own_words_are_quoted_unchanged(tmp_path):
    words = "do not set data.chat_template to `plain`"
    with pytest.raises(UserError, match=rf"\({words}\)\. Set data\.chat_template to `chatml`"):
        read(tmp_path, {"messages": AGENT}, f"{{{{ raise_exception('{words}') }}}}")


@pytest.mark.parametrize("second", [calling(OSLO), said("assistant", "More.")])
def test_two_turns_of_the_assistant_in_a_row_are_warned_of(tmp_path, second):
    (remark,) = read(tmp_path, {"messages": [AGENT[1], said("assistant", "Wait."), second]}, FORGETFUL)[1]
    assert "a stop token comes between them" in remark

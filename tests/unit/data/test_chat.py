import pytest

from tests.support.chat_oracle import oracle
from tests.support.data_fixtures import TOKENIZER_KINDS, make_tokenizer
from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.chats.format import ChatFormat, end_of_turn_id, prompt_tokens, template_for, with_template
from torchtitan_ext.data.rows.messages import Message
from torchtitan_ext.errors import UserError

CHAT = [
    {"role": "system", "content": "Answer in kind."},
    {"role": "user", "content": "Say the statement "},
    {"role": "assistant", "content": "the statement"},
    {"role": "user", "content": "the statement\n\nAgain, naïve 日本語?"},
    {"role": "assistant", "content": "🙂 12345,\n  é"},
]
STOPS = {
    "bytes": "<|end_of_text|>",
    "llama3": "<|eot_id|>",
    "chatml": "<|im_end|>",
    "llama2": " </s>",
    "metaspace": " </s>",
}


def encode(kind, messages, template=None):
    """The ids, and the text of those that are trained."""
    tokenizer = make_tokenizer(kind)
    chat = ChatFormat(tokenizer, template or template_for(tokenizer, DataOptions()))
    (run,) = chat.encode([chat.render([Message(**turn, trained=turn["role"] == "assistant") for turn in messages])])
    return run.tokens.tolist(), tokenizer.decode(run.tokens[run.trained].tolist())


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
@pytest.mark.parametrize("messages", [CHAT, CHAT[1:]], ids=["system", "no-system"])
def test_ids_equal_transformers_and_only_responses_and_their_stops_are_trained(kind, messages):
    tokenizer = make_tokenizer(kind)
    template = template_for(tokenizer, DataOptions())
    settings = {"chat_template": template, "return_dict": False}
    ids, trained = encode(kind, messages)
    assert ids == oracle(kind).apply_chat_template(messages, **settings)
    # A SentencePiece token may have the space before the response in it.
    assert trained.replace("</s> ", "</s>") == CHAT[2]["content"] + STOPS[kind] + CHAT[4]["content"] + STOPS[kind]
    prompt = prompt_tokens(tokenizer, template, messages[:-1])
    assert prompt == oracle(kind).apply_chat_template(messages[:-1], add_generation_prompt=True, **settings)
    assert tokenizer.decode([end_of_turn_id(tokenizer, template)]) == STOPS[kind].strip()


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_special_tokens_typed_in_messages_stay_text(kind):
    tokenizer = make_tokenizer(kind)
    special = set(tokenizer.special_tokens.values())
    typed = " ".join(list(tokenizer.special_tokens)[:12]) + STOPS[kind]
    ids, trained = encode(kind, [*CHAT, {"role": "user", "content": typed}, {"role": "assistant", "content": typed}])
    usual_ids, _ = encode(kind, CHAT + CHAT[1:3])
    assert [token for token in ids if token in special] == [token for token in usual_ids if token in special]
    assert tokenizer.decode(ids).count(typed) == 2 and trained.endswith(typed + STOPS[kind])
    earlier_turns = encode(kind, CHAT)[0][:-1]
    assert ids[: len(earlier_turns)] == earlier_turns


def test_a_response_is_found_after_the_template_trims_or_rewrites_it():
    messages = [CHAT[1], {"role": "assistant", "content": " think | answer\n"}]
    assert encode("llama3", messages)[1] == "think | answer<|eot_id|>"
    template = "{% for m in messages %}{{ m.content.split('|')[-1].strip() + eos_token }}{% endfor %}"
    assert encode("bytes", messages, template)[1] == "answer<|end_of_text|>"


@pytest.mark.parametrize(("kind", "name"), [("llama3", "llama3"), ("chatml", "chatml")])
def test_named_templates_are_those_of_their_family(kind, name):
    messages = [{**turn, "content": turn["content"].strip()} for turn in CHAT]
    assert encode(kind, messages, template_for(make_tokenizer(kind), DataOptions(chat_template=name))) == encode(
        kind, messages
    )
    with pytest.raises(UserError, match="which the tokenizer lacks"):
        template_for(make_tokenizer("bytes"), DataOptions(chat_template=name))


def test_the_template_for_a_base_model_is_as_documented():
    assert make_tokenizer("bytes").decode(encode("bytes", CHAT[:3])[0]) == (
        "<|begin_of_text|>### System:\nAnswer in kind.\n\n### User:\nSay the statement \n\n"
        "### Assistant:\nthe statement<|end_of_text|>\n\n"
    )


def test_a_tuned_tokenizer_carries_the_template_and_stops_at_its_end_of_turn(tmp_path):
    base = make_tokenizer("chatml")
    (tmp_path / "mine.jinja").write_text(base.chat_template + "{# mine #}")
    template = template_for(base, DataOptions(chat_template=str(tmp_path / "mine.jinja")))
    tuned = with_template(base, template)
    assert tuned.chat_template.endswith("{# mine #}")
    assert tuned.decode(tuned.stop_ids) == "<|endoftext|><|im_end|>"
    assert base.decode(ChatFormat(base, template).marker_token_ids) == "<|im_start|><|im_end|>"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('no system turns') }}", "no system turns"),
        ("\n{% for %}", "Line 2 of the chat template"),
        ("{% for m in messages %}{{ m.content }}.{% endfor %}", "never learn to stop"),
        ("{{ messages[0].content }}{{ eos_token }}", "cannot be found"),
    ],
)
def test_a_template_that_cannot_be_used_says_why(template, message):
    with pytest.raises(UserError, match=message):
        encode("bytes", CHAT, template)


@pytest.mark.parametrize(("kind", "recommended"), [("chatml", "chatml"), ("llama3", "llama3"), ("bytes", "plain")])
@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('no system turns') }}",
        "{{ 'x' * 1000000 }}",
        "{% for m in messages %}{{ m.content }}.{% endfor %}",
        "{{ messages[0].content }}{{ eos_token }}",
    ],
)
def test_an_error_recommends_the_template_whose_tokens_the_model_knows(kind, recommended, template):
    with pytest.raises(UserError, match=rf"\. Set data\.chat_template to `{recommended}`, or to a Jinja file"):
        encode(kind, CHAT, template)

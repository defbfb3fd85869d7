import json

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.support.data_fixtures import PROSE, TOKENIZER_KINDS, make_tokenizer, tiktoken_ranks, write_tiktoken
from torchtitan_ext.data.tokenization.tokenizer import load_tokenizer
from torchtitan_ext.data.tokenization.vocabularies import LLAMA3_WORD_PATTERN
from torchtitan_ext.errors import UserError

AWKWARD = "It's 12345 o'clock:\r\n\n  naïve\t日本語 🙂 the statement is executed ."


@pytest.fixture(scope="module")
def meta_file(tmp_path_factory):
    return write_tiktoken(tmp_path_factory.mktemp("meta") / "tokenizer.model")


def test_the_default_is_the_bytes_of_utf8():
    tokenizer = load_tokenizer(None)
    text = AWKWARD + "".join(map(chr, range(0x800)))
    assert tokenizer.encode(text) == list(text.encode())
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (258, 256, 257)


def test_a_tiktoken_file_gives_the_ids_that_tiktoken_gives(meta_file):
    ours = load_tokenizer(meta_file)
    theirs = tiktoken.Encoding("test", pat_str=LLAMA3_WORD_PATTERN, mergeable_ranks=tiktoken_ranks(), special_tokens={})
    assert ours.encode(PROSE + AWKWARD) == theirs.encode(PROSE + AWKWARD)

    @settings(derandomize=True, deadline=None, database=None)
    @given(st.text("the staino\n\r\t'1é日."))
    def agree(text):
        assert ours.encode(text) == theirs.encode(text)

    agree()


def test_a_tiktoken_file_has_llama3s_special_tokens_after_its_own(meta_file):
    tokenizer, first = load_tokenizer(meta_file.parent), len(tiktoken_ranks())
    assert (tokenizer.vocab_size, tokenizer.bos_id) == (first + 256, first)
    assert tokenizer.stop_ids == (first + 1, first + 8, first + 9)
    assert tokenizer.decode([first + 6, first + 9]) == "<|start_header_id|><|eot_id|>"


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_a_typed_special_token_stays_text(kind):
    tokenizer = make_tokenizer(kind)
    text = "say " + " and ".join(list(tokenizer.special_tokens)[:12])
    assert not set(tokenizer.encode(text)) & set(tokenizer.special_tokens.values())
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("kind", TOKENIZER_KINDS)
def test_saved_files_give_the_same_ids_in_transformers_and_here(kind, tmp_path):
    tokenizer = make_tokenizer(kind)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    theirs, reloaded = AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)
    for text in (AWKWARD, " a leading space", PROSE[:2000]):
        assert theirs.encode(text, add_special_tokens=False) == tokenizer.encode(text)
    assert (theirs.bos_token_id, theirs.eos_token_id) == (tokenizer.bos_id, tokenizer.eos_id)
    assert len(theirs) == tokenizer.vocab_size
    assert theirs.chat_template == reloaded.chat_template == tokenizer.chat_template
    assert reloaded.fingerprint == tokenizer.fingerprint


def test_different_tokenizers_have_different_fingerprints():
    assert len({make_tokenizer(kind).fingerprint for kind in TOKENIZER_KINDS}) == len(TOKENIZER_KINDS)


def test_the_files_beside_tokenizer_json_are_read(tmp_path):
    pipeline = make_tokenizer("chatml").bare_pipeline(parse_special_tokens=True)
    pipeline.enable_truncation(4)
    pipeline.save(str(tmp_path / "tokenizer.json"))
    templates = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<|im_end|>"}}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": None, "chat_template": templates}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, 2]}))
    tokenizer = load_tokenizer(tmp_path)
    assert (tokenizer.bos_id, tokenizer.stop_ids, tokenizer.chat_template) == (None, (2, 0), "usual")
    assert tokenizer.decode(tokenizer.encode(AWKWARD)) == AWKWARD
    (tmp_path / "chat_template.jinja").write_text("newer")
    assert load_tokenizer(tmp_path / "tokenizer.json").chat_template == "newer"


@pytest.mark.parametrize(
    "numbered", [{}, {"900": {"content": "<b>", "special": False}, "901": {"content": "<end>", "special": True}}]
)
def test_tokens_that_only_the_settings_name_get_the_ids_that_transformers_gives(tmp_path, numbered):
    make_tokenizer("chatml").pipeline.save(str(tmp_path / "tokenizer.json"))
    settings = {"pad_token": "<pad>", "eos_token": "<end>", "bos_token": "<begin>", "added_tokens_decoder": numbered}
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.pipeline.get_vocab() == theirs.get_vocab()
    assert (ours.bos_id, ours.eos_id) == (theirs.bos_token_id, theirs.eos_token_id)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.model", b"\n\x0e\n\x05<unk>\x15\x00", "(?s)SentencePiece.*python -c"),
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.model", b"IQ== 0\nIg== 1\nIw\n", r"tokenizer\.model:3"),
        ("tokenizer.model", b"IQ== 0\n", "lacks some of its tokens"),
        ("tokenizer.model", b"", "neither"),
        ("tokenizer.json", b'{"model": ', "not a tokenizer.json"),
        ("vocab.txt", b"a\n", "has no tokenizer.json or tokenizer.model"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(tmp_path)

"""The byte-level vocabulary and Meta's tiktoken files, as `tokenizers` pipelines.

Training then runs the very pipeline that is exported, so the two cannot disagree.
"""

import base64
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers, processors

from torchtitan_ext.errors import UserError

BEGIN_OF_TEXT, END_OF_TEXT = "<|begin_of_text|>", "<|end_of_text|>"
LLAMA3_STOP_TOKENS = (END_OF_TEXT, "<|eom_id|>", "<|eot_id|>")
LLAMA3_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_SPECIAL_TOKEN_COUNT = 256
_LLAMA3_NAMED_TOKENS = {
    0: BEGIN_OF_TEXT,
    1: END_OF_TEXT,
    4: "<|finetune_right_pad_id|>",
    6: "<|start_header_id|>",
    7: "<|end_header_id|>",
    8: "<|eom_id|>",
    9: "<|eot_id|>",
    10: "<|python_tag|>",
}


def byte_pipeline() -> tokenizers.Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8; 256 begins a text and 257 ends it."""
    return _pipeline({bytes([byte]): byte for byte in range(256)}, [BEGIN_OF_TEXT, END_OF_TEXT])


def tiktoken_pipeline(path: Path) -> tokenizers.Tokenizer:
    """Meta's Llama 3 `tokenizer.model`: a line for each token, with its bytes in base64 and its rank."""
    ranks = {}
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            if line.strip():
                token, rank = line.split()
                ranks[base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise UserError(f"{path}:{number}: not a line of a tiktoken file. Download the file again.") from None
    if sorted(ranks.values()) != list(range(len(ranks))) or any(bytes([byte]) not in ranks for byte in range(256)):
        raise UserError(f"{path} lacks some of its tokens. Download the file again.")
    reserved = (f"<|reserved_special_token_{index}|>" for index in range(_LLAMA3_SPECIAL_TOKEN_COUNT))
    return _pipeline(ranks, [_LLAMA3_NAMED_TOKENS.get(i) or next(reserved) for i in range(_LLAMA3_SPECIAL_TOKEN_COUNT)])


def _pipeline(ranks: dict[bytes, int], special_tokens: list[str]) -> tokenizers.Tokenizer:
    # Byte-level BPE spells each byte as one printable character: itself if it is one, and otherwise one from 256 on.
    printable = set(map(ord, pre_tokenizers.ByteLevel.alphabet()))
    stand_ins = {byte: 256 + i for i, byte in enumerate(byte for byte in range(256) if byte not in printable)}
    vocabulary = {token.decode("latin-1").translate(stand_ins): rank for token, rank in ranks.items()}
    # tiktoken joins the neighbours that make the token of lowest rank, so every way to halve a token is a merge.
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=vocabulary.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    pipeline = tokenizers.Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(LLAMA3_WORD_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    pipeline.decoder = decoders.ByteLevel()
    pipeline.add_special_tokens([AddedToken(token, special=True, normalized=False) for token in special_tokens])
    pipeline.post_processor = processors.TemplateProcessing(
        single=f"{BEGIN_OF_TEXT} $A", special_tokens=[(BEGIN_OF_TEXT, len(ranks))]
    )
    return pipeline

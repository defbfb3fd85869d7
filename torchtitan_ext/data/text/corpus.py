"""Documents as a stream of pieces, each small enough to tokenize on its own."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np

from torchtitan_ext.data.rows.account import SPELLED_OUT, Account
from torchtitan_ext.data.storage.selection import Selection
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer

PIECE_CHARS = 1 << 16
LONGEST_WORD_CHARS = 1 << 20  # a longer run with no word boundary is cut wherever it has got to
MAX_HELD_OUT_CHARS = 1_000_000
_WORD_END = re.compile(r"(?<=[^\W_])\W")
_PROBE_CHARS = 64
# Stands in for the word before a piece, since some tokenizers treat the start of a text differently.
_LEAD_IN = "a"

Document = Iterable[str]  # its text, in chunks
Shard = Callable[[], Iterable[Document]]


@dataclass(frozen=True)
class Corpus:
    """Documents in shards, such as files. A shard can be opened without reading those before it."""

    name: str
    shards: Sequence[Shard]
    fingerprint: str
    countable: bool = True  # whether it is finite and near enough to be read through just to count it
    account: Account = field(default_factory=Account)  # collects remarks as the shards are read
    selection: Selection | None = None

    def noting_special_tokens(self, tokenizer: Tokenizer) -> "Corpus":
        def noted(document: Document, where: str) -> Iterator[str]:
            is_noted = False
            for chunk in document:
                if not is_noted and (is_noted := tokenizer.spells_out_a_token(chunk)):
                    self.account.note(where, [SPELLED_OUT])
                yield chunk

        def read(shard: Shard, name: object) -> Iterator[Document]:
            return (noted(document, f"{name}, document {number}") for number, document in enumerate(shard(), start=1))

        names = self.selection.files if self.selection else [self.name] * len(self.shards)
        return replace(self, shards=[partial(read, *pair) for pair in zip(self.shards, names, strict=True)])


@dataclass(frozen=True)
class Piece:
    text: str
    starts_document: bool
    ends_document: bool


PieceReader = Callable[[], Iterator[Piece]]


def piece_readers(corpus: Corpus, tokenizer: Tokenizer) -> list[PieceReader]:
    """For each shard, a function that reads its documents as pieces."""

    def read(shard: Shard) -> Iterator[Piece]:
        for document in shard():
            yield from _cut(document, tokenizer)

    return [partial(read, shard) for shard in corpus.shards]


def tokenize(pieces: Sequence[Piece], tokenizer: Tokenizer) -> list[np.ndarray]:
    """The ids of each piece, with BOS before a document and EOS after it."""
    lead_in = tokenizer.encode(_LEAD_IN)
    bos, eos = [] if tokenizer.bos_id is None else [tokenizer.bos_id], [tokenizer.eos_id]
    texts = [piece.text if piece.starts_document else _LEAD_IN + piece.text for piece in pieces]
    arrays = []
    for piece, ids in zip(pieces, tokenizer.encode_many(texts), strict=True):
        if piece.starts_document:
            ids = ids if ids[:1] == bos else bos + ids  # the text may have its own, if those are read as tokens
        elif ids[: len(lead_in)] == lead_in:
            ids = ids[len(lead_in) :]
        else:  # cut inside a word, with which the lead-in has merged
            ids = tokenizer.encode(piece.text)
        arrays.append(np.array(ids + eos if piece.ends_document and ids[-1:] != eos else ids, dtype=np.int64))
        tokenizer.check_within_model(arrays[-1], "The text")
    return arrays


def _cut(document: Document, tokenizer: Tokenizer) -> Iterator[Piece]:
    text, at_start = "", True
    for chunk in document:
        for offset in range(0, len(chunk), PIECE_CHARS):
            text += chunk[offset : offset + PIECE_CHARS]
            if len(text) > PIECE_CHARS and (cut := _safe_cut(text, tokenizer)):
                yield Piece(text[:cut], at_start, ends_document=False)
                text, at_start = text[cut:], False
    if text:
        yield Piece(text, at_start, ends_document=True)


def _safe_cut(text: str, tokenizer: Tokenizer) -> int | None:
    """A place late in `text`, at the end of a word, where this tokenizer is seen to give the same ids if cut."""
    lead_in_tokens = len(tokenizer.encode(_LEAD_IN))
    last = len(text) - _PROBE_CHARS
    for match in islice(_WORD_END.finditer(text, max(_PROBE_CHARS, last - PIECE_CHARS // 2), last), 100):
        cut = match.start()
        left, right = text[cut - _PROBE_CHARS : cut], text[cut : cut + _PROBE_CHARS]
        apart = tokenizer.encode(left) + tokenizer.encode(_LEAD_IN + right)[lead_in_tokens:]
        if apart == tokenizer.encode(left + right):
            return cut
    return last if len(text) > LONGEST_WORD_CHARS else None


def split_off_head(readers: Sequence[PieceReader], share: float) -> tuple[list[PieceReader], list[PieceReader]]:
    """Readers of the first `share` of the characters (at most MAX_HELD_OUT_CHARS), and readers of the rest."""
    shard_chars: list[int] = []
    seen = 0
    for read in readers:
        seen_before = seen
        for piece in read():
            seen += len(piece.text)
            if seen * share >= MAX_HELD_OUT_CHARS:
                break
        shard_chars.append(seen - seen_before)
        if seen * share >= MAX_HELD_OUT_CHARS:
            break
    wanted = min(MAX_HELD_OUT_CHARS, max(1, round(seen * share)))
    head: list[PieceReader] = []
    rest = list(readers)
    for index, chars in enumerate(shard_chars):
        if taken := min(chars, wanted):
            head.append(partial(_before, readers[index], taken))
            rest[index] = partial(_after, readers[index], taken)
            wanted -= taken
    return head, rest


def _before(read: PieceReader, chars: int) -> Iterator[Piece]:
    for piece in read():
        yield piece if len(piece.text) <= chars else replace(piece, text=piece.text[:chars], ends_document=False)
        chars -= len(piece.text)
        if chars <= 0:
            return


def _after(read: PieceReader, chars: int) -> Iterator[Piece]:
    for piece in read():
        if chars <= 0:
            yield piece
        elif len(piece.text) > chars:
            yield replace(piece, text=piece.text[chars:], starts_document=False)
        chars -= len(piece.text)

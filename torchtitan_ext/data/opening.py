"""From options to an order of sequences, for training or held out."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from torchtitan_ext.config.sections.data import DataOptions, ValidationOptions
from torchtitan_ext.data.chats.format import template_for
from torchtitan_ext.data.datasets import Chats, DatasetFactory, find_dataset
from torchtitan_ext.data.mix import Mix
from torchtitan_ext.data.order import Order
from torchtitan_ext.data.readers import reader_for
from torchtitan_ext.data.storage.records import Record
from torchtitan_ext.data.storage.selection import Purpose
from torchtitan_ext.data.text.corpus import Corpus, piece_readers, split_off_head
from torchtitan_ext.data.text.windows import TextOrder
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer
from torchtitan_ext.data.tuning.examples import Tally
from torchtitan_ext.data.tuning.packing import ExampleOrder
from torchtitan_ext.errors import UserError
from torchtitan_ext.machine.progress import track

logger = logging.getLogger(__name__)

_GOLDEN_RATIO = (5**0.5 - 1) / 2
_SURVEYED_DOCUMENTS, _SURVEYED_CHARS = 1000, 1 << 22  # how much of a text is checked before training


def open_training(
    options: DataOptions,
    validation: ValidationOptions | None,
    tokenizer: Tokenizer,
    seq_len: int,
    seed: int,
    datasets: Mapping[str, DatasetFactory],
    checks_all: bool = False,
) -> Order:
    """The training data, less what `validation` splits off. With `checks_all`, a text is read through first."""
    ratio = validation.share_split_off(options) if validation else 0.0
    parts = {
        name: _open(part, tokenizer, seq_len, seed, datasets, ratio, training_purpose(validation), checks_all)
        for name, part in options.parts.items()
    }
    return _mixed(parts, options)


def training_purpose(validation: ValidationOptions | None) -> Purpose:
    return Purpose(held_out_elsewhere=validation.dataset_path if validation and validation.enable else None)


def open_held_out(
    options: DataOptions,
    validation: ValidationOptions,
    tokenizer: Tokenizer,
    seq_len: int,
    seed: int,
    datasets: Mapping[str, DatasetFactory],
    checks_all: bool = False,
) -> Order:
    """The data that `validation` names, or else what it splits off. It is never shuffled."""
    own = validation.held_out(options)
    ratio = 0.0 if own else validation.split_ratio
    parts = {
        name: _open(part, tokenizer, seq_len, seed, datasets, ratio, Purpose(is_held_out=True), checks_all)
        for name, part in (own or options).parts.items()
    }
    return _mixed(parts, own or options)


def _mixed(parts: dict[str, Order], options: DataOptions) -> Order:
    if not options.mix:
        return parts[""]
    return Mix(parts, {name: entry.weight for name, entry in zip(parts, options.mix, strict=True)})


def _open(
    options: DataOptions,
    tokenizer: Tokenizer,
    seq_len: int,
    seed: int,
    datasets: Mapping[str, DatasetFactory],
    split_ratio: float,
    purpose: Purpose,
    checks_all: bool,
) -> Order:
    held_out = purpose.is_held_out
    is_opened_again = held_out and split_ratio > 0  # it is a part of the training files, which have been remarked on
    dataset = find_dataset(options, datasets, Purpose() if is_opened_again else purpose)
    if dataset.selection and not is_opened_again:
        for note in dataset.selection.notes:
            logger.info("%s", note)
        for warning in dataset.selection.warnings:
            logger.warning("%s", warning)
    if options.reads_special_tokens if isinstance(dataset, Chats) else options.parse_special_tokens:
        tokenizer = replace(tokenizer, parses_special_tokens=True)
    shuffle = not held_out and (isinstance(dataset, Chats) if options.shuffle is None else options.shuffle)
    name = dataset.name + (" (held out)" if held_out else " (less what is held out)" if split_ratio else "")
    if isinstance(dataset, Corpus):
        dataset = dataset.noting_special_tokens(tokenizer)
        if not is_opened_again:
            _survey(dataset, checks_all)
        readers = piece_readers(dataset, tokenizer)
        if split_ratio:
            head, rest = split_off_head(readers, split_ratio)
            readers = head if held_out else rest
        return TextOrder(replace(dataset, name=name), readers, tokenizer, seq_len, shuffle, seed)

    reader = reader_for(options)
    chat = reader.chat_format(tokenizer, template_for(tokenizer, options), options.chat_template_kwargs)
    for variable in () if held_out else chat.unread_variables:
        logger.warning(
            "data.chat_template_kwargs: %s has no effect, since the chat template does not read it.", variable
        )
    records = split_rows(dataset.records, split_ratio, held_out) if split_ratio else dataset.records
    kind = reader.pairs if options.has_pairs else reader.examples
    examples = kind(track(records, "Tokenizing rows"), chat, options, seq_len)
    if not examples:
        raise _no_examples_error(name, examples.tally, "validation.seq_len" if held_out else "training.seq_len")
    if losses := examples.tally.losses():
        logger.warning("Of the %s rows of %s: %s.", f"{examples.tally.rows:,}", name, "; ".join(losses))
    examples.tally.account.warn(name)
    template_name = _template_name(tokenizer, options)
    markers = chat.marker_token_ids if options.apply_chat_template else ()
    return ExampleOrder(name, examples, seq_len, shuffle, seed, options.packing, template_name, markers)


def _survey(corpus: Corpus, checks_all: bool) -> None:
    """Read the start of a text, or all of it, to count what will not be trained as it is written."""
    documents = chars = 0
    is_whole = False
    # A bad row further on is no reason not to train on those before it.
    with suppress(*() if checks_all else [UserError]):
        everything = (document for read in corpus.shards for document in read())
        for document in track(everything, "Checking documents") if checks_all else everything:
            documents += 1
            for chunk in document:
                if (chars := chars + len(chunk)) >= _SURVEYED_CHARS and not checks_all:
                    break
            if not checks_all and (documents >= _SURVEYED_DOCUMENTS or chars >= _SURVEYED_CHARS):
                break
        else:
            is_whole = True
    if checks_all:
        logger.info(f"All {documents:,} documents of {corpus.name} can be read: {chars:,} characters.")
    corpus.account.warn(corpus.name + ("" if is_whole else f" (counted in its first {documents:,} documents)"))
    corpus.account.warns_at_once = True


def split_rows(records: Iterable[Record], ratio: float, held_out: bool) -> Iterator[Record]:
    # Multiples of the golden ratio spread evenly over a file of any length, and fall in step with no pattern in it.
    return (record for index, record in enumerate(records) if (index * _GOLDEN_RATIO % 1 < ratio) == held_out)


def _no_examples_error(name: str, tally: Tally, length_key: str) -> UserError:
    if not tally.rows:
        return UserError(f"There are no rows in {name}. Check dataset_path.")
    tally.account.warn(name)
    fix = f"Raise {length_key}: the shortest row has {min(tally.uncut_lengths):,} tokens" if tally.uncut_lengths else ""
    return UserError(
        f"No token of {name} would be trained. Of its {tally.rows:,} rows, {'; '.join(tally.losses())}. "
        f"{fix or 'Check the rows and data.columns'}."
    )


def _template_name(tokenizer: Tokenizer, options: DataOptions) -> str:
    if not options.apply_chat_template:
        return "none"
    if options.chat_template is not None:
        return "data.chat_template" if "{{" in options.chat_template else options.chat_template
    return "the model's own" if tokenizer.chat_template else "plain, since the model has none"

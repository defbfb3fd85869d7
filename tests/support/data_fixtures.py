"""Small tokenizers in the style of each model family, and short cuts for the data tests."""

import base64
import json
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
import torch
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.data.feed import open_feed
from torchtitan_ext.data.tokenization.tokenizer import Tokenizer, load_tokenizer

PROSE = "\n".join(topics[name] for name in sorted(topics))[:30_000]
TOKENIZER_KINDS = ("bytes", "llama3", "chatml", "llama2", "metaspace")

LLAMA3_TEMPLATE = """{{- bos_token }}
{%- for turn in messages %}
    {{- '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' ~ turn.content | trim ~ '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""
CHATML_TEMPLATE = """{% if messages[0].role != 'system' %}
<|im_start|>system
Be brief.<|im_end|>
{% endif %}
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{% generation %}{{ turn.content }}{% endgeneration %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
LLAMA2_TEMPLATE = """{%- set has_system = messages[0].role == 'system' %}
{%- for turn in messages[1 if has_system else 0:] %}
    {%- if (turn.role == 'user') != loop.index is odd %}{{ raise_exception('turns must alternate') }}{% endif %}
    {%- if turn.role == 'user' %}
        {%- set rules = '<<SYS>>\n' ~ messages[0].content ~ '\n<</SYS>>\n\n' if has_system and loop.first else '' %}
        {{- bos_token ~ '[INST] ' ~ (rules ~ turn.content).strip() ~ ' [/INST]' }}
    {%- else %}
        {{- ' ' ~ turn.content.strip() ~ ' ' ~ eos_token }}
    {%- endif %}
{%- endfor %}"""


@cache
def tiktoken_ranks():
    """The bytes, then the commonest short strings: many tokens can be merged in more than one way."""
    data = PROSE.encode()
    counts = Counter(data[start : start + size] for size in (2, 3, 4, 5) for start in range(len(data) - size))
    tokens = [bytes([byte]) for byte in reversed(range(256))] + [token for token, _ in counts.most_common(800)]
    return {token: rank for rank, token in enumerate(tokens)}


def write_tiktoken(path):
    path.write_text("".join(f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in tiktoken_ranks().items()))
    return path


@cache
def make_tokenizer(kind):
    if kind == "bytes":
        return load_tokenizer(None)
    if kind == "llama3":
        with tempfile.TemporaryDirectory() as folder:
            meta = load_tokenizer(write_tiktoken(Path(folder) / "tokenizer.model"))
        return Tokenizer(meta.pipeline, meta.named_tokens, LLAMA3_TEMPLATE)
    if kind == "chatml":
        pipeline = tokenizers.Tokenizer(models.BPE())
        pipeline.pre_tokenizer, pipeline.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        pipeline.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
        special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        _train(pipeline, special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
        return Tokenizer(pipeline, {"eos_token": "<|endoftext|>"}, CHATML_TEMPLATE)
    return Tokenizer(_sentencepiece_style(kind), {"bos_token": "<s>", "eos_token": "</s>"}, LLAMA2_TEMPLATE)


def _sentencepiece_style(kind):
    """No splitting into words, and a space put in front: of every segment (llama2) or of the first (metaspace)."""
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    _train(learner, special_tokens=["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    model = json.loads(learner.to_str())["model"]
    pipeline = tokenizers.Tokenizer(models.BPE(model["vocab"], list(map(tuple, model["merges"])), byte_fallback=True))
    if kind == "llama2":
        pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    pipeline.decoder = decoders.Sequence(steps)
    pipeline.add_special_tokens(["<s>", "</s>"])
    return pipeline


def _train(pipeline, **settings):
    pipeline.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=900, show_progress=False, **settings))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def options_for(dataset, path=None, **settings):
    return DataOptions(dataset=dataset, dataset_path=path and str(path), **settings)


def feed_of(options, kind="bytes", **settings):
    defaults = {"seq_len": 64, "global_batch_size": 6, "rank": 0, "ranks": 1, "seed": 0}
    return open_feed(options, make_tokenizer(kind), **defaults | settings)


def take(feed, steps):
    return [feed.next_batch() for _ in range(steps)]


def contents(*batches):
    """The batches joined, in a form that can be compared."""
    tensors = zip(*((batch.inputs, batch.labels, batch.positions) for batch in batches), strict=True)
    return [None if parts[0] is None else torch.cat(parts).tolist() for parts in tensors]

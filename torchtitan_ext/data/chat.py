"""Conversations as tokens, through the model's chat template, with the responses marked."""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from torchtitan_ext.config.sections.data import DataOptions
from torchtitan_ext.config.text import read_text
from torchtitan_ext.data import sandbox
from torchtitan_ext.data.account import SPELLED_OUT
from torchtitan_ext.data.conversations import Message
from torchtitan_ext.data.omissions import Omissions
from torchtitan_ext.data.order import Run
from torchtitan_ext.data.responses import Span, find_responses
from torchtitan_ext.data.templates import NAMED_TEMPLATES, USE_ANOTHER
from torchtitan_ext.data.tokenizer import Tokenizer, any_of
from torchtitan_ext.errors import UserError

MAX_TEMPLATE_BYTES = 1 << 20
_SAMPLE = (Message("user", "Hello"), Message("assistant", "Hi", trained=True))


def template_for(tokenizer: Tokenizer, options: DataOptions) -> str:
    """The template in effect: `data.chat_template`, else the tokenizer's own, else `plain`."""
    choice = options.chat_template
    if choice is None:
        return tokenizer.chat_template or NAMED_TEMPLATES["plain"]
    if choice in NAMED_TEMPLATES:
        for marker in re.findall(r"<\|\w+\|>", NAMED_TEMPLATES[choice]):
            if marker not in tokenizer.special_tokens:
                raise UserError(
                    f'data.chat_template = "{choice}" needs {marker}, which the tokenizer lacks. {USE_ANOTHER}'
                )
        return NAMED_TEMPLATES[choice]
    if "{{" in choice:
        return choice
    if not (path := Path(choice).expanduser()).is_file():
        raise UserError(f'data.chat_template = "{choice}" is not a file, nor one of {", ".join(NAMED_TEMPLATES)}.')
    if path.stat().st_size > MAX_TEMPLATE_BYTES:
        raise UserError(f"{path} is too large to be a chat template. {USE_ANOTHER}")
    return read_text(path)


def prompt_tokens(tokenizer: Tokenizer, template: str, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """The tokens after which the model's answer to `messages` begins."""
    chat = ChatFormat(tokenizer, template)
    rendered = chat.render([Message(message["role"], message["content"]) for message in messages], as_prompt=True)
    return chat.encode([rendered])[0].tokens.tolist()


def end_of_turn_id(tokenizer: Tokenizer, template: str) -> int:
    """The token with which the model is trained to end a response."""
    sample = ChatFormat(tokenizer, template).sample
    return int(sample.tokens[sample.trained][-1])


def with_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    """The tokenizer of a model that was tuned with `template`: it carries it, and stops at the end of a turn."""
    stop_ids = (*tokenizer.other_stop_ids, end_of_turn_id(tokenizer, template))
    return replace(tokenizer, chat_template=template, other_stop_ids=stop_ids)


@dataclass(frozen=True)
class Rendered:
    text: str
    trained_spans: list[Span]  # characters of each response and its stop token
    has_aliases: bool
    remarks: Sequence[str] = ()  # on what is not in the text as it was written


class ChatFormat:
    """A template and a tokenizer.

    Where a message has a special token typed in it, the template's own special tokens are swapped for aliases, and
    the text goes to a pipeline that knows only the aliases.
    """

    def __init__(self, tokenizer: Tokenizer, template: str, is_first_reader: bool = False) -> None:
        self._tokenizer, self._template, self._is_first_reader = tokenizer, template, is_first_reader
        sandbox.render(template, [])
        self._added = tokenizer.pipeline.get_added_tokens_decoder()
        self._stop = re.compile(rf"\s*(?:{any_of(t.content for t in self._added.values() if t.content.strip())})")
        self._nonce = f"{secrets.randbits(64):020}"  # in no user's text, and digits survive a template's filters
        self._response = self._stand_in("response")
        self._typed = re.compile(self._stand_in(r"typed(\d+)"))
        self._omissions = Omissions(template, self._fill, self._stand_in)

    @cached_property
    def sample(self) -> Run:
        """One short exchange."""
        return self.encode([self.render(_SAMPLE)])[0]

    @property
    def marker_token_ids(self) -> tuple[int, ...]:
        return tuple(sorted(self._added.keys() & self.sample.tokens.tolist()))

    def render(self, messages: Sequence[Message], *, as_prompt: bool = False) -> Rendered:
        if not as_prompt:
            return self.render_all([messages])[0]
        messages, has_typed = self._hiding_typed(messages)
        text = self._fill(messages, as_prompt=True)
        return Rendered(self._aliased(text) if has_typed else text, [], has_typed)

    def render_all(self, conversations: Sequence[Sequence[Message]]) -> list[Rendered]:
        """In one call of the sandbox, whose round trip takes longer than a short conversation."""
        hidden = list(map(self._hiding_typed, conversations))
        forms = [[messages, *self._outlines(messages)] for messages, _ in hidden]
        texts = iter(sandbox.render(self._template, [self._variables(form) for own in forms for form in own]))
        return [self._marked(*each, *islice(texts, len(own))) for each, own in zip(hidden, forms, strict=True)]

    def remarks_on_tokens(self, tokens: np.ndarray, where: str) -> list[str]:
        self._tokenizer.check_within_model(tokens, where)
        has_unknown = self._tokenizer.unknown_id is not None and self._tokenizer.unknown_id in tokens
        return ["the tokenizer lacks a character, and gives its token for an unknown one"] * has_unknown

    def encode(self, conversations: Sequence[Rendered]) -> list[Run]:
        usual = [rendered.text for rendered in conversations if not rendered.has_aliases]
        encodings = iter(self._tokenizer.markup_pipeline.encode_batch(usual, add_special_tokens=False))
        runs = []
        for rendered in conversations:
            if rendered.has_aliases:
                pipeline, real_ids = self._alias_pipeline
                encoding = pipeline.encode(rendered.text, add_special_tokens=False)
                ids = [real_ids.get(token_id, token_id) for token_id in encoding.ids]
            else:
                encoding = next(encodings)
                ids = encoding.ids
            runs.append(Run(np.array(ids, dtype=np.int32), _overlapping(encoding, rendered.trained_spans)))
        return runs

    def _variables(self, messages: Sequence[Message], as_prompt: bool = False) -> dict[str, Any]:
        turns = [message.as_dict() for message in messages]
        usual = {"messages": turns, "add_generation_prompt": as_prompt, "tools": None, "documents": None}
        return usual | self._tokenizer.named_tokens

    def _fill(self, messages: Sequence[Message], as_prompt: bool = False) -> str:
        return sandbox.render(self._template, [self._variables(messages, as_prompt)])[0]

    def _hiding_typed(self, messages: Sequence[Message]) -> tuple[Sequence[Message], bool]:
        if not any(self._tokenizer.spells_out_a_token(text) for message in messages for text in message.texts()):
            return messages, False
        return [message.with_texts(partial(self._swap_special, kind="typed")) for message in messages], True

    def _outlines(self, messages: Sequence[Message]) -> Iterator[list[Message]]:
        yield [Message(m.role, self._response, extras=m.extras) if m.trained else m for m in messages]
        if any(message.trained and message.extras for message in messages):
            # Without a response's other keys, it shows where the template begins to write what they hold.
            yield [Message(m.role, self._response) if m.trained else m for m in messages]

    def _marked(self, messages: Sequence[Message], has_typed: bool, text: str, *outlines: str) -> Rendered:
        gaps, (*before, after) = outlines[0].split(self._response), outlines[-1].split(self._response)
        prompts = [*(gap.removesuffix(self._opening) for gap in before), after]
        spans = find_responses(text, [m.content for m in messages if m.trained], gaps, prompts, self._stop)
        remarks = self._omissions.find(messages, text, spans)
        if has_typed:
            return Rendered(*self._aliased_with_spans(text, spans), True, [*remarks, SPELLED_OUT])
        return Rendered(text, spans, False, remarks)

    @cached_property
    def _opening(self) -> str:
        """What the template puts between the generation prompt and a response. The model must write that too."""
        request = Message("user", self._stand_in("request"))
        before = self._fill([request, Message("assistant", self._response)]).partition(self._response)[0]
        prompt = self._fill([request], as_prompt=True)
        if not before.startswith(prompt):  # the prompt has more than a response does, such as an opened thought
            return ""
        return "" if self._is_first_reader else before.removeprefix(prompt)

    def _stand_in(self, name: str) -> str:
        return f"<{self._nonce}{name}>"

    def _swap_special(self, text: str, kind: str) -> str:
        ids = self._tokenizer.special_tokens
        return self._tokenizer.special_pattern.sub(lambda match: self._stand_in(f"{kind}{ids[match[0]]}"), text)

    def _aliased(self, text: str) -> str:
        return self._typed.sub(lambda match: self._added[int(match[1])].content, self._swap_special(text, "alias"))

    def _aliased_with_spans(self, text: str, spans: Sequence[Span]) -> tuple[str, list[Span]]:
        edges = [0, *(edge for span in spans for edge in span), len(text)]
        parts = [self._aliased(text[start:stop]) for start, stop in pairwise(edges)]
        moved = list(accumulate(map(len, parts[:-1])))
        return "".join(parts), list(zip(moved[::2], moved[1::2], strict=True))

    @cached_property
    def _alias_pipeline(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """The pipeline, and the id for which each alias's id stands."""
        pipeline = self._tokenizer.bare_pipeline(parse_special_tokens=False)
        aliases = {
            token_id: tokenizers.AddedToken(
                self._stand_in(f"alias{token_id}"),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self._added.items()
            if token.special
        }
        pipeline.add_tokens(list(aliases.values()))
        ids = {token.content: alias_id for alias_id, token in pipeline.get_added_tokens_decoder().items()}
        return pipeline, {ids[alias.content]: token_id for token_id, alias in aliases.items()}


def _overlapping(encoding: tokenizers.Encoding, spans: Sequence[Span]) -> np.ndarray:
    """For each token, whether any of its characters is in a span."""
    mask = np.zeros(len(encoding), dtype=bool)
    offsets = encoding.offsets
    for start, stop in spans:
        mask[bisect_right(offsets, start, key=itemgetter(1)) : bisect_left(offsets, stop, key=itemgetter(0))] = True
    return mask

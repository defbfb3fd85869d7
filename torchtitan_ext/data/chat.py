"""Conversations as tokens, through the model's chat template, with the responses marked."""

import json
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from torchtitan_ext.data.messages import Chat, Message
from torchtitan_ext.data.omissions import Omissions
from torchtitan_ext.data.order import Run
from torchtitan_ext.data.responses import Span, find_call, find_responses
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


def prompt_tokens(
    tokenizer: Tokenizer,
    template: str,
    messages: Sequence[Mapping[str, str]],
    variables: Mapping[str, Any] | None = None,
) -> list[int]:
    """The tokens after which the model's answer to `messages` begins."""
    chat = ChatFormat(tokenizer, template, variables=variables)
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
    by_message: Mapping[int, Sequence[str]] = field(default_factory=dict)  # those of them that are about one


class ChatFormat:
    """A template and a tokenizer.

    Where a message has a special token typed in it, the template's own special tokens are swapped for aliases, and
    the text goes to a pipeline that knows only the aliases.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        is_first_reader: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """`variables` are the template's for every row that does not have its own."""
        self._tokenizer, self._template, self._is_first_reader = tokenizer, template, is_first_reader
        self._usual = {"tools": None, "documents": None, **tokenizer.named_tokens, **(variables or {})}
        self._openings: dict[str, str] = {}
        sandbox.render(template, [])
        self._added = tokenizer.pipeline.get_added_tokens_decoder()
        self._stop = re.compile(rf"\s*(?:{any_of(t.content for t in self._added.values() if t.content.strip())})")
        self._nonce = f"{secrets.randbits(64):020}"  # in no user's text, and digits survive a template's filters
        self._response = self._stand_in("response")
        self._typed = re.compile(self._stand_in(r"typed(\d+)"))
        self._omissions = Omissions(template, lambda messages: self._fill(Chat(messages)), self._stand_in)
        self.unread_variables = [name for name in variables or () if not self._omissions.reads(name)]

    @cached_property
    def sample(self) -> Run:
        """One short exchange."""
        return self.encode([self.render(_SAMPLE)])[0]

    @property
    def marker_token_ids(self) -> tuple[int, ...]:
        return tuple(sorted(self._added.keys() & self.sample.tokens.tolist()))

    def render(self, messages: Sequence[Message], *, as_prompt: bool = False) -> Rendered:
        if not as_prompt:
            return self.render_all([Chat(messages)])[0]
        chat, has_typed = self._hiding_typed(Chat(messages))
        text = self._fill(chat, as_prompt=True)
        return Rendered(self._aliased(text) if has_typed else text, [], has_typed)

    def render_all(self, chats: Sequence[Chat]) -> list[Rendered]:
        """In one call of the sandbox, whose round trip takes longer than a short conversation."""
        hidden = list(map(self._hiding_typed, chats))
        forms = [[chat, *self._outlines(chat)] for chat, _ in hidden]
        texts = iter(sandbox.render(self._template, [self._variables(form) for own in forms for form in own]))
        return [self._marked(*each, *islice(texts, len(own))) for each, own in zip(hidden, forms, strict=True)]

    def as_document(self, text: str) -> Rendered:
        """With no template: BOS, the text and EOS."""
        chat, has_typed = self._hiding_typed(Chat([Message("", text)]))
        bos, eos = (self._tokenizer.named_tokens.get(role, "") for role in ("bos_token", "eos_token"))
        text = bos + chat.messages[0].content + eos
        text = self._aliased(text) if has_typed else text
        return Rendered(text, [(0, len(text))], has_typed, [SPELLED_OUT] * has_typed)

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

    def _variables(self, chat: Chat, as_prompt: bool = False) -> dict[str, Any]:
        turns = [message.as_dict() for message in chat.messages]
        return {**self._usual, **chat.variables, "messages": turns, "add_generation_prompt": as_prompt}

    def _fill(self, chat: Chat, as_prompt: bool = False) -> str:
        return sandbox.render(self._template, [self._variables(chat, as_prompt)])[0]

    def _hiding_typed(self, chat: Chat) -> tuple[Chat, bool]:
        if not any(map(self._tokenizer.spells_out_a_token, chat.texts())):
            return chat, False
        return chat.with_texts(partial(self._swap_special, kind="typed")), True

    def _outlines(self, chat: Chat) -> Iterator[Chat]:
        messages, response = chat.messages, self._response
        yield chat.with_messages([replace(m, content=response) if _is_response(m) else m for m in messages])
        if any(_is_response(message) and message.extras for message in messages):
            # Without a response's other keys, it shows where the template begins to write what they hold.
            yield chat.with_messages([Message(m.role, response) if _is_response(m) else m for m in messages])

    def _marked(self, chat: Chat, has_typed: bool, text: str, *outlines: str) -> Rendered:
        gaps, (*before, after) = outlines[0].split(self._response), outlines[-1].split(self._response)
        prompts = [*(gap.removesuffix(self._opening(chat)) for gap in before), after]
        responses = {index: message.content for index, message in enumerate(chat.messages) if _is_response(message)}
        found = find_responses(text, list(responses.values()), gaps, prompts, self._stop)
        by_index = dict(zip(responses, found, strict=True)) | self._find_calls(chat, text)
        spans, by_message = sorted(by_index.values()), self._omissions.find(chat.messages, text, by_index)
        remarks = [
            *(remark for own in by_message.values() for remark in own),
            *self._omissions.of_variables(chat, text),
        ]
        if has_typed:
            return Rendered(*self._aliased_with_spans(text, spans), True, [*remarks, SPELLED_OUT], by_message)
        return Rendered(text, spans, False, remarks, by_message)

    def _find_calls(self, chat: Chat, text: str) -> dict[int, Span]:
        """The trained turns that call tools, if the template shows that they do."""
        turns = [index for index, message in enumerate(chat.messages) if message.trained and message.calls]
        if not turns:
            return {}
        # A mark at the end of each other speaker's text is a place that a prompt and the whole text have in common.
        marks, messages = re.compile(self._stand_in(r"end\d+")), list(chat.messages)
        for index, message in enumerate(messages):
            if message.role != "assistant":
                words, mark = message.content.rstrip(), self._stand_in(f"end{index}")
                messages[index] = replace(message, content=words + mark + message.content[len(words) :])
        forms = [(messages, False), *((messages[: turn + has_it], not has_it) for turn in turns for has_it in (0, 1))]
        marked, *texts = sandbox.render(self._template, [self._variables(chat.with_messages(m), p) for m, p in forms])

        spans = {}
        for turn, prompt, ending_there in zip(turns, texts[::2], texts[1::2], strict=True):
            after, mark = 0, "".join(marks.findall(prompt)[-1:])
            if mark and mark in marked and text.startswith(before := marks.sub("", marked.partition(mark)[0])):
                after, prompt = len(before), prompt.partition(mark)[2]
            # A call may end with a token of its own.
            stops = [self._end_of_turn, *self._tokenizer.special_pattern.findall(ending_there)[-1:]]
            span = find_call(text, after, marks.sub("", prompt), re.compile(any_of(stops)))
            if all(call["name"] in text[slice(*span)] for call in messages[turn].calls):
                spans[turn] = span
        return spans

    @cached_property
    def _end_of_turn(self) -> str:
        return self._added[int(self.sample.tokens[self.sample.trained][-1])].content

    def _opening(self, chat: Chat) -> str:
        """What the template puts between the generation prompt and a response. The model must write that too."""
        switches = {name: value for name, value in chat.variables.items() if isinstance(value, bool)}
        if (key := json.dumps(switches)) not in self._openings:
            request, response = Message("user", self._stand_in("request")), Message("assistant", self._response)
            before = self._fill(Chat([request, response], switches)).partition(self._response)[0]
            prompt = self._fill(Chat([request], switches), as_prompt=True)
            has_none = self._is_first_reader or not before.startswith(prompt)  # a prompt may have an opened thought
            self._openings[key] = "" if has_none else before.removeprefix(prompt)
        return self._openings[key]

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


def _is_response(message: Message) -> bool:
    return message.trained and not message.calls


def _overlapping(encoding: tokenizers.Encoding, spans: Sequence[Span]) -> np.ndarray:
    """For each token, whether any of its characters is in a span."""
    mask = np.zeros(len(encoding), dtype=bool)
    offsets = encoding.offsets
    for start, stop in spans:
        mask[bisect_right(offsets, start, key=itemgetter(1)) : bisect_left(offsets, stop, key=itemgetter(0))] = True
    return mask

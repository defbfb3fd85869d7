"""What a chat template leaves out of a conversation."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from torchtitan_ext.data.conversations import MARKS, Message, texts_in
from torchtitan_ext.data.records import is_empty
from torchtitan_ext.data.responses import Span
from torchtitan_ext.errors import UserError, quoted

_TO_KEEP_IT = "To keep it, set data.chat_template to `plain`, or to a template of your own"

Shape = tuple[tuple[str, tuple[str, ...]], ...]  # each message's role, and the keys that hold its texts


class Omissions:
    """A text is kept if the template has a place for it, and if the result has all of it but for white space.

    Either test alone would miss some: a short text may be elsewhere in the result, and a template may cut a text
    by what is in it.
    """

    def __init__(self, source: str, fill: Callable[[Sequence[Message]], str], stand_in: Callable[[str], str]) -> None:
        self._words, self._fill, self._stand_in = set(re.findall(r"\w+", source)), fill, stand_in
        self._without_a_place = functools.lru_cache(maxsize=1024)(self._probe)

    def find(self, messages: Sequence[Message], text: str, spans: Sequence[Span]) -> list[str]:
        shape = tuple((m.role, tuple(k for k, value in m.extras.items() if isinstance(value, str))) for m in messages)
        without_a_place, result, own_spans = self._without_a_place(shape), _Result(text), iter(spans)
        remarks = []
        for index, message in enumerate(messages):
            if message.trained and not _Result(text[slice(*next(own_spans))]).has(message.content):
                remarks.append(f"the chat template removes text from a response, such as its reasoning. {_TO_KEEP_IT}")
            for key, value in {"content": "" if message.trained else message.content, **message.extras}.items():
                if is_empty(value) or str(key).strip().lower() in MARKS:
                    continue
                has_place = (index, key) not in without_a_place if isinstance(value, str) else key in self._words
                if (remark := _remark(key, message.role)) in remarks:  # a search that fails reads the whole text
                    continue
                if not (has_place and all(map(result.has, texts_in(value)))):
                    remarks.append(remark)
        return remarks

    def _probe(self, shape: Shape) -> set[tuple[int, str]]:
        """Renders a conversation of this shape, with a stand-in for each text."""
        places = [(index, key) for index, (_, keys) in enumerate(shape) for key in ("content", *keys)]
        numbers = {place: str(number) for number, place in enumerate(places)}
        messages = []
        for index, (role, keys) in enumerate(shape):
            message = Message(role, self._stand_in(numbers[index, "content"]))
            messages.append(replace(message, extras={key: self._stand_in(numbers[index, key]) for key in keys}))
        try:
            shown = set(re.findall(self._stand_in(r"(\d+)"), self._fill(messages)))
        except UserError:  # it wants real values, so only the second test is left
            return set()
        return {place for place in places if numbers[place] not in shown}


def _remark(key: str, role: str) -> str:
    if key == "content":
        return f"the chat template leaves out text of a {role} message. {_TO_KEEP_IT}"
    return f"the key {quoted(str(key))} of a message is not shown by the chat template"


class _Result:
    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def has(self, piece: str) -> bool:
        if (found := self._text.find(piece.strip(), self._position)) >= 0:  # pieces mostly come in order
            self._position = found
            return True
        as_json = (json.dumps(piece, ensure_ascii=escapes)[1:-1] for escapes in (False, True))
        return any("".join(form.split()) in self._without_spaces for form in (piece, *as_json))

    @functools.cached_property
    def _without_spaces(self) -> str:
        return "".join(self._text.split())

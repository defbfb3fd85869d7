"""What a chat template leaves out of a conversation."""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from torchtitan_ext.data.chats.responses import Span
from torchtitan_ext.data.rows.conversations import MARKS
from torchtitan_ext.data.rows.messages import Chat, Message, texts_in
from torchtitan_ext.data.storage.json_values import is_empty
from torchtitan_ext.errors import UserError, quoted

_CALL_ID_KEYS = {"tool": ("tool_call_id", "name")}  # they say which call a result answers, as the order does
_TO_KEEP_IT = "To keep it, set data.chat_template to `{}`, or to a template of your own"
_NO_CALLS = "the chat template does not show tool calls, so a turn that has one is not trained"

CALLS_NOT_SHOWN = f"{_NO_CALLS}. {_TO_KEEP_IT.format('plain')}"  # the whole remark, where `plain` is recommended
BAD_TOOL_NAME = (
    "a tool's name has a control or invisible character, a quote or a backslash, so the turn that calls it is not "
    "trained. Remove that character from the name"
)

Shape = tuple[tuple[str, tuple[str, ...]], ...]  # each message's role, and the keys that hold its texts


class Omissions:
    """Finds the parts of a conversation that are missing from its rendered text.

    A text is kept if the template has a place for it, and if the result has all of it but for white space. Either test
    alone would miss some: a short text may be elsewhere in the result, and a template may cut a text by what is in it.
    """

    def __init__(
        self,
        source: str,
        fill: Callable[[Sequence[Message]], str],
        stand_in: Callable[[str], str],
        recommended: str = "plain",
    ) -> None:
        """`recommended` names the template that the remarks advise in place of this one."""
        self._advice = _TO_KEEP_IT.format(recommended)
        self._words, self._fill, self._stand_in = set(re.findall(r"\w+", source)), fill, stand_in
        self._never_rendered = functools.lru_cache(maxsize=1024)(self._probe)

    def find(self, messages: Sequence[Message], text: str, spans: Mapping[int, Span]) -> dict[int, list[str]]:
        """The remarks on what `text` lacks of each message. They and the trained `spans` are by the message's index."""
        shape = tuple((m.role, tuple(k for k, value in m.extras.items() if isinstance(value, str))) for m in messages)
        never_rendered, result = self._never_rendered(shape), _Result(text)
        found, unshown = defaultdict(list), set()
        for index, message in enumerate(messages):
            if message.is_accounted_for:
                continue
            response = _Result(text[slice(*spans[index])]) if index in spans else None
            if response and not response.has(message.content):
                found[index].append(
                    f"the chat template removes text from a response, such as its reasoning. {self._advice}"
                )
            if message.trained and not response:
                # A call is found by its tool's name, which fails if the template has to escape a character of it.
                has_bad_name = any(_needs_escaping(str(call["name"])) for call in message.calls)
                found[index].append(BAD_TOOL_NAME if has_bad_name else f"{_NO_CALLS}. {self._advice}")
            elif not all(map((response or result).has, texts_in(message.calls))):
                found[index].append(f"the chat template leaves out a part of a tool call. {self._advice}")
            for key, value in {"content": "" if response else message.content, **message.extras}.items():
                identifies_a_call = key == "tool_calls" or key in _CALL_ID_KEYS.get(message.role, ())
                if is_empty(value) or identifies_a_call or str(key).strip().lower() in MARKS:
                    continue
                remark = _remark(key, message.role, self._advice)
                if remark in unshown and not response:  # a search that fails reads the whole text
                    continue
                has_place = (index, key) not in never_rendered if isinstance(value, str) else key in self._words
                if not (has_place and all(map(result.has, texts_in(value)))):
                    found[index].append(remark)
                    unshown.add(remark)
        return dict(found)

    def of_variables(self, chat: Chat, text: str) -> list[str]:
        tools, result = chat.variables.get("tools", ()), _Result(text)
        functions = (tool.get("function", tool) for tool in tools if isinstance(tool, Mapping))
        names = (texts_in(tool.get("name")) for tool in functions if isinstance(tool, Mapping))
        unread = [name for name, value in chat.variables.items() if not (self.reads(name) or is_empty(value))]
        # A template that prints a tool without `tojson` escapes its name as Python does.
        are_shown = all(result.has(name) or result.has(repr(name)[1:-1]) for own in names for name in own)
        unread += [] if are_shown else ["tools"]
        return [f"the chat template does not read {quoted(name)}. {self._advice}" for name in dict.fromkeys(unread)]

    def reads(self, variable: str) -> bool:
        return variable in self._words

    def _probe(self, shape: Shape) -> set[tuple[int, str]]:
        """The (message, key) places that the template never renders, found by filling each with a placeholder."""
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


def _needs_escaping(name: str) -> bool:
    return not name.isprintable() or '"' in name or "\\" in name


def _remark(key: str, role: str, advice: str) -> str:
    if key == "content":
        return f"the chat template leaves out text of a {role} message. {advice}"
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

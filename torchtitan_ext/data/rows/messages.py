"""A conversation as a chat template is given it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

_MAX_DEPTH = 50  # the deepest nesting in a message's values
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    trained: bool = False
    extras: Mapping[str, Any] = field(default_factory=dict)  # its other keys, which the template is given too
    is_accounted_for: bool = False  # another example of the same row trains it or reports on it

    @property
    def calls(self) -> Sequence[Mapping[str, Any]]:
        """The name and the arguments of each tool that it calls."""
        return [call["function"] for call in self.extras.get("tool_calls", ())]

    def as_dict(self) -> dict[str, Any]:
        """The message as a template gets it. As in transformers, the reasoning is under both of its usual keys."""
        reasoning = [self.extras[key] for key in _REASONING_KEYS if self.extras.get(key) is not None]
        message = {"role": self.role, "content": self.content, **self.extras}
        return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]} if reasoning else message

    def texts(self) -> list[str]:
        return [self.content, *texts_in(self.extras)] if self.extras else [self.content]

    def with_texts(self, change: Callable[[str], Any]) -> "Message":
        return replace(self, content=change(self.content), extras=map_texts(self.extras, change))


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)  # the row's template variables, such as `tools`

    def texts(self) -> list[str]:
        return [*(text for message in self.messages for text in message.texts()), *texts_in(self.variables)]

    def with_texts(self, change: Callable[[str], Any]) -> "Chat":
        return Chat([message.with_texts(change) for message in self.messages], map_texts(self.variables, change))

    def with_messages(self, messages: Sequence[Message]) -> "Chat":
        return Chat(messages, self.variables)

    def trained_from(self, first: int) -> "Chat":
        earlier = (replace(message, trained=False) for message in self.messages[:first])
        return self.with_messages([*earlier, *self.messages[first:]])

    @property
    def last_turn(self) -> int:
        """Where the responses to the last answered user message begin."""
        last = max((index for index, message in enumerate(self.messages) if message.role == "assistant"), default=0)
        return max((index + 1 for index in range(last) if self.messages[index].role == "user"), default=0)


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def map_texts(value: Any, change: Callable[[str], Any], depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, Mapping):
        return {key: map_texts(item, change, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(item, change, depth + 1) for item in value]
    return change(value) if isinstance(value, str) else value

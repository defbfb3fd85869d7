"""Templates that show a response in full only while no later turn follows, as Qwen3's does with reasoning.

In use, the model writes each response in full, and later reads it shortened. So such a response is trained in an
example that ends with it, and is only context in the whole conversation.
"""

from collections.abc import Collection
from dataclasses import replace

from torchtitan_ext.data.chat import ChatFormat, Rendered
from torchtitan_ext.data.messages import Chat


def examples_of(chat: Chat, whole: Rendered, format: ChatFormat) -> list[Rendered]:
    """The whole conversation first, and then as few of its beginnings as show every response at its fullest."""
    earlier = [index for index in whole.by_message if chat.messages[index].trained and index + 1 < len(chat.messages)]
    if not earlier:
        return [whole]
    as_last = format.render_all([_ending_with(chat, [turn]) for turn in earlier])
    least = {turn: len(rendered.by_message.get(turn, ())) for turn, rendered in zip(earlier, as_last, strict=True)}

    def shortened_in(rendered: Rendered) -> list[int]:
        return [turn for turn, remarks in rendered.by_message.items() if len(remarks) > least.get(turn, len(remarks))]

    examples, rendered = [], whole
    while shortened := shortened_in(rendered):
        examples += format.render_all([_as_context(chat, shortened)])
        chat = _ending_with(chat, shortened)
        (rendered,) = format.render_all([chat])
    return [*examples, rendered]


def _ending_with(chat: Chat, turns: Collection[int]) -> Chat:
    beginning = chat.with_messages(chat.messages[: max(turns) + 1])
    return _as_context(beginning, set(range(max(turns))).difference(turns))


def _as_context(chat: Chat, indices: Collection[int]) -> Chat:
    messages = enumerate(chat.messages)
    return chat.with_messages(
        [replace(m, trained=False, is_accounted_for=True) if i in indices else m for i, m in messages]
    )

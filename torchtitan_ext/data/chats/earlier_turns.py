"""Cuts a conversation into examples, so that each response is trained after the prompt that inference would give it.

Many templates render a conversation's earlier turns otherwise once it goes on. Mistral's moves the tools to the last
user turn, and Qwen3's removes earlier reasoning. A response that the whole conversation shows after another prompt, or
shortened, is only context there, and is trained in an example that ends with it.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from torchtitan_ext.data.chats.format import ChatFormat, Rendered
from torchtitan_ext.data.chats.responses import ResponsesLost
from torchtitan_ext.data.rows.messages import Chat

_FEW_RESPONSES = 32  # up to so many, rendering every prompt costs less than tokenizing the chat once more


def render_examples(chats: Sequence[Chat], format: ChatFormat, max_tokens: int) -> list[list[Rendered]]:
    """The examples of each conversation, the longest first. The caller cuts them at `max_tokens`."""
    examples: dict[int, list[Rendered]] = {}
    for own_format in dict.fromkeys(map(format.for_chat, chats)):
        own = {n: own_format.adapted(chat) for n, chat in enumerate(chats) if format.for_chat(chat) is own_format}
        examples |= zip(own, _render_with_one_template(list(own.values()), own_format, max_tokens), strict=True)
    return [examples[number] for number in range(len(chats))]


def _render_with_one_template(chats: Sequence[Chat], format: ChatFormat, max_tokens: int) -> Iterator[list[Rendered]]:
    """The examples of conversations that all take the same one of the tokenizer's templates."""
    plain, typed = zip(*map(format.mask_typed_tokens, chats), strict=True)
    wholes = _render_whole(plain, format)
    prompts = format.prompts(
        [_up_to_max_tokens(*each, format, max_tokens) for each in zip(plain, wholes, typed, strict=True)]
    )
    for chat, hidden, has_typed, whole, own_prompts in zip(chats, plain, typed, wholes, prompts, strict=True):
        remarks = format.remarks_on_prompts(chat)
        cut = [replace(each, remarks=[*each.remarks, *remarks]) for each in _cut(hidden, whole, own_prompts, format)]
        yield list(map(format.restore_typed_tokens, cut)) if has_typed else cut


def _up_to_max_tokens(chat: Chat, whole: Rendered | None, has_typed: bool, format: ChatFormat, max_tokens: int) -> Chat:
    """The chat without the responses that begin after `max_tokens`.

    Rendering a prompt for every turn would take time that grows with the square of the chat's length.
    """
    if whole is None or len(whole.spans) <= _FEW_RESPONSES:
        return chat
    (run,) = format.encode([format.restore_typed_tokens(whole) if has_typed else whole])
    begun = np.count_nonzero(np.diff(run.trained[:max_tokens].astype(np.int8), prepend=0) > 0)
    return chat.with_messages(chat.messages[: min(sorted(whole.spans)[begun:], default=None)])


def _render_whole(chats: Sequence[Chat], format: ChatFormat) -> list[Rendered | None]:
    """Each conversation rendered whole, or None where the template drops earlier responses altogether."""
    try:
        return [*format.render_all(chats)]
    except ResponsesLost:
        if len(chats) > 1:
            return [whole for chat in chats for whole in _render_whole([chat], format)]
        if _trained(chats[0]) == [len(chats[0].messages) - 1]:
            raise
        return [None]


def _cut(chat: Chat, whole: Rendered | None, prompts: Mapping[int, str], format: ChatFormat) -> list[Rendered]:
    """Split one conversation into examples.

    Each round trains the responses that follow their inference prompts, and goes on with the prefix that holds the
    others.
    """
    examples: list[Rendered] = []
    as_last: dict[int, Rendered] = {}
    while True:
        last = len(chat.messages) - 1
        if whole is None:
            moved = [turn for turn in _trained(chat) if turn != last]
        else:
            as_last |= rendered_as_last(chat, whole.by_message.keys() - as_last.keys(), format)
            moved = [n for n in _trained(chat) if _is_out_of_place(n, whole, prompts.get(n), as_last.get(n, whole))]
        if not moved and whole:
            return [*examples, whole.starting_after(prompts)]

        rest, later = as_context(chat, moved), [turn for turn in moved if turn != last]
        if whole and last in moved:  # even at the end it has another prompt, so the two are joined
            examples.append(format.after_prompt(as_context(chat, later), whole, prompts[last]))
        if _trained(rest) or (whole and last not in moved):  # the second has the remarks on what follows
            (rendered,) = _render_whole([rest], format)
            examples += _cut(rest, rendered, prompts, format)
        if not later:
            return examples
        chat = ending_with(chat, later)
        (whole,) = _render_whole([chat], format)


def _is_out_of_place(turn: int, whole: Rendered, prompt: str | None, as_last: Rendered) -> bool:
    if turn not in whole.spans:
        return turn in as_last.spans
    return is_shortened(turn, whole, as_last) or (prompt is not None and not whole.follows(prompt, turn))


def is_shortened(turn: int, whole: Rendered, as_last: Rendered) -> bool:
    return len(whole.by_message.get(turn, ())) > len(as_last.by_message.get(turn, ()))


def rendered_as_last(chat: Chat, turns: Collection[int], format: ChatFormat) -> dict[int, Rendered]:
    """For each earlier response among `turns`, the rendered prefix of the conversation that ends with it."""
    earlier = [turn for turn in _trained(chat) if turn in turns and turn + 1 < len(chat.messages)]
    beginnings = format.render_all([ending_with(chat, [turn]) for turn in earlier]) if earlier else []
    return dict(zip(earlier, beginnings, strict=True))


def _trained(chat: Chat) -> list[int]:
    return [index for index, message in enumerate(chat.messages) if message.trained]


def ending_with(chat: Chat, turns: Collection[int]) -> Chat:
    """The prefix that ends with the last of `turns`, and trains only them. Other examples cover the rest."""
    beginning = chat.with_messages(chat.messages[: max(turns) + 1])
    return as_context(beginning, set(range(max(turns))).difference(turns))


def as_context(chat: Chat, indices: Collection[int]) -> Chat:
    messages = enumerate(chat.messages)
    return chat.with_messages(
        [replace(m, trained=False, is_accounted_for=True) if i in indices else m for i, m in messages]
    )

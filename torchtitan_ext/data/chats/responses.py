"""Where the responses are in what a chat template has rendered.

The template need not mark them. It is rendered again with a stand-in for each response, which gives the *outline*: the
text between the responses. Whatever lies between those stretches in the real text is the model's to write.

A turn that calls tools has no one text for a stand-in to replace, so it is found by the generation prompt before it.
"""

import os
import re
from collections.abc import Sequence

from torchtitan_ext.data.chats.templates import USE_ANOTHER
from torchtitan_ext.errors import UserError

_LOST = "the responses cannot be found in what the chat template makes of them."

Span = tuple[int, int]


class ResponsesLost(UserError):
    """The rendered text lacks a response, or the end of one."""


def find_responses(
    text: str,
    responses: Sequence[str],
    gaps: Sequence[str],
    prompts: Sequence[str],
    stop: re.Pattern[str],
    advice: str = USE_ANOTHER,
) -> list[Span]:
    """The characters of each response, from the end of its generation prompt to the end of its stop token.

    `gaps` is the outline. `prompts` is the same, with each gap cut where its generation prompt ends: after that a
    template may put a space, or the reasoning. `advice` ends the error if the template cannot be used.
    """
    if len(gaps) != len(responses) + 1:
        raise ResponsesLost(f"{_LOST} {advice}")
    pairs = zip(gaps, prompts if len(prompts) == len(gaps) else gaps, strict=True)
    fixed = [prompt if gap.startswith(prompt) else gap for gap, prompt in pairs]
    if not text.startswith(fixed[0]):
        raise ResponsesLost(f"{_LOST} {advice}")
    spans, start, stop_token = [], len(fixed[0]), None
    for index, response in enumerate(responses):
        opening, following = gaps[index][len(fixed[index]) :], fixed[index + 1]
        # Templates keep a response or trim it. After any other change, it ends where the template's text resumes.
        forms = (opening + response, opening + response.strip())
        kept = [form for form in forms if text.startswith(form + following, start)]
        end = start + len(kept[0]) if kept else text.find(following, start)
        if end < 0:
            raise ResponsesLost(f"{_LOST} {advice}")
        stop_token = stop.match(following)
        spans.append((start, end + (stop_token.end() if stop_token else 0)))
        start = end + len(following)
    if spans and stop_token is None:
        raise UserError(
            "the chat template puts no special token after the response, so the model would never learn to stop. "
            + advice
        )
    return spans


def find_call(text: str, after: int, prompt_end: str, stop: re.Pattern[str]) -> Span:
    """The characters of a turn that calls tools.

    `after` is an offset in `text`, and `prompt_end` is what the turn's generation prompt has from that offset on.
    """

    def end_of_turn(start: int) -> int:
        if (found := stop.search(text, start)) is None:
            raise ResponsesLost(_LOST)
        return found.end()

    *earlier_turns, header = stop.split(prompt_end)
    for _ in earlier_turns:
        after = end_of_turn(after)
    start = after + len(os.path.commonprefix([header, text[after : after + len(header)]]))  # noqa: RUF071
    return start, end_of_turn(start)

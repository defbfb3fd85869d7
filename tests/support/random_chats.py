"""Seeded conversations with tools, and templates that change a conversation's beginning as it goes on."""

import random

WORDS = ["the", "name", "is", "bound", "to", "an", "object", "café", "list", "of", "42", "values"]
VALUES = {
    "city": ["Oslo", "Límá", ""],
    "days": [1, 3, 12],
    "scale": [2, 0.5, 3.0, 1e-3],
    "exact": [True, False],
    "when": ["2024-05-01", "2024-05-01T08:30:00"],
    "tags": [[], ["a"], ["b", "c"]],
    "box": [{"width": 1}, {"height": 2}, {"height": 4, "width": 3}],
    "note": [None, "soon"],
}

_TURN = """{{- '<|im_start|>' ~ m.role ~ '\n' ~ BEFORE ~ m.content }}
{%- for call in m.tool_calls or [] %}{{ '<call>' ~ call.function | tojson ~ '</call>' }}{% endfor %}
{{- '<|im_end|>\n' }}"""
_LOOP = """{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
START
{%- for m in messages %}{% set is_late = loop.index0 >= last.user %}{% if SHOWN %}TURN{% endif %}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
_TOOLS_FIRST = "{{- tools | tojson if tools else '' }}"


def _template(start=_TOOLS_FIRST, shown="true", before="''"):
    turn = _TURN.replace("BEFORE", f"({before})")
    return _LOOP.replace("START", start).replace("SHOWN", shown).replace("TURN", turn)


CHANGING_TEMPLATES = {
    "changes nothing": _template(),
    "tools at the last question": _template("", before="tools | tojson if tools and loop.index0 == last.user else ''"),
    "system at the last question": _template(
        shown="m.role != 'system'",
        before="messages[0].content if messages[0].role == 'system' and loop.index0 == last.user else ''",
    ),
    "system only in a prompt": _template(
        shown="m.role != 'system'",
        before="messages[0].content if messages[0].role == 'system' and loop.last and m.role == 'user' else ''",
    ),
    "drops earlier reasoning": _template(
        before="'<think>' ~ m.reasoning_content ~ '</think>' if is_late and m.reasoning_content else ''"
    ),
    "drops earlier results": _template(shown="is_late or m.role != 'tool'"),
    "drops earlier rounds": _template(shown="is_late or m.role == 'system'"),
    "keeps three messages": _template(shown="loop.revindex <= 3"),
    "counts the messages": _template(_TOOLS_FIRST + "{{- messages | length }}"),
}


def random_chat(seed, names=tuple(VALUES)):
    """A row in OpenAI's layout, whose calls have arguments of these names. No two of its responses are alike."""
    draw = random.Random(seed)

    def text():
        return " ".join(draw.choices(WORDS, k=draw.randint(1, 4)))

    def tool(name):
        properties = {key: {"description": text()} for key in draw.sample(names, draw.randint(1, min(3, len(names))))}
        return {"name": name, "parameters": {"type": "object", "properties": properties}}

    def call(tool):
        keys = list(tool["parameters"]["properties"])
        arguments = {key: draw.choice(VALUES[key]) for key in draw.sample(keys, draw.randint(1, len(keys)))}
        return {"type": "function", "function": {"name": tool["name"], "arguments": arguments}}

    def response(**more):
        reasoning = {"reasoning_content": text()} if draw.random() < 0.4 else {}
        return {"role": "assistant", "content": f"{text()} ({len(messages)})", **reasoning, **more}

    tools = [tool(name) for name in draw.sample(["weather", "resize", "book"], draw.randint(1, 2))]
    messages = [{"role": "system", "content": text()}] * (draw.random() < 0.5)
    for _ in range(draw.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        for _ in range(draw.choice([0, 1, 1, 2])):
            calls = [call(draw.choice(tools)) for _ in range(draw.randint(1, 2))]
            messages.append(response(tool_calls=calls))
            messages += [{"role": "tool", "content": text()} for _ in calls]
        messages.append(response())
    return {"messages": messages, "tools": [{"type": "function", "function": each} for each in tools]}

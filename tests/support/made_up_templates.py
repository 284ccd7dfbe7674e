"""Seeded, made-up chat templates. Each is a random choice of the parts in which real ones differ."""

import json
import random
import re
from typing import NamedTuple

from genexp.models.tiny import tiny_tokenizer

# In a header, ROLE stands for the turn's role.
HEADERS = [
    "<|im_start|>ROLE\n",
    "<|ROLE|>",
    "<|ROLE|>\n",
    "### ROLE:\n",
    "ROLE: ",
    "<|head|>ROLE<|body|>\n\n",
    "[ROLE] ",
]
ENDERS = ["<|im_end|>\n", "<|eot|>", "<|endoftext|>", " </s>", "\n<|end|>\n", "\n\n", "\n[END]\n"]
BEFORE_ANSWER = [
    "",
    "",
    "Answer: ",
    "\nFinal answer:\n",
    "<answer>",
    "<|final|>",
    "<|channel|>reply<|text|>",
    "> ",
    "\n",
]
AFTER_ANSWER = ["", "", "", "</answer>", ".", "\n-- the assistant", " [DONE]", "<|done|>", "\n", ". Over\nand out"]
REASONING_MARKS = [
    None,
    None,
    ("<think>\n", "\n</think>\n\n"),
    ("<reasoning>", "</reasoning>"),
    ("[THINK]", "[/THINK]"),
    ("<|thought|>", "<|/thought|>"),
    ("<|begin_of_thought|>\n", "\n<|end_of_thought|>\n"),
    ("Thought: ", "\nReply: "),
]
_JSON = '{{ {"name": f.name, "arguments": f.arguments} | tojson }}'
_VALUE = "{{ v if v is string else v | tojson }}"
_KEYWORDS = "{% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %}"
_EACH_ARGUMENT = "{% for k, v in f.arguments.items() %}"
# What opens the calls, one call, what parts two, and what closes them.
CALL_SYNTAXES = {
    "tagged": ("", f"<tool_call>\n{_JSON}\n</tool_call>", "\n", ""),
    "bare": ("", _JSON, "\n", ""),
    "list": ("[TOOL_CALLS][", _JSON, ", ", "]"),
    "fenced": ("\n```json\n", _JSON, "\n", "\n```"),
    "whole": ("", "<|call|>{{ {'type': 'function', 'function': f} | tojson }}", "", ""),
    "other keys": ("", '<invoke>{{ {"tool": f.name, "input": f.arguments} | tojson }}</invoke>', "", ""),
    "name first": ("", "<function={{ f.name }}>{{ f.arguments | tojson }}</function>", "", ""),
    "react": ("", "\nAction: {{ f.name }}\nAction Input: {{ f.arguments | tojson }}", "", ""),
    "python": ("<|calls|>[", "{{ f.name }}(" + _KEYWORDS + ")", ", ", "]<|/calls|>"),
    "bare python": ("\n[", "{{ f.name }}(" + _KEYWORDS + ")", ", ", "]"),
    "xml": (
        "<calls>",
        '<invoke name="{{ f.name }}">'
        + _EACH_ARGUMENT
        + '<arg name="{{ k }}">'
        + _VALUE
        + "</arg>{% endfor %}</invoke>",
        "\n",
        "</calls>",
    ),
    "lines": ("", "\nCALL {{ f.name }}" + _EACH_ARGUMENT + "\n  {{ k }}: " + _VALUE + "{% endfor %}", "", ""),
}
_TOKEN = re.compile(r"<\|[\w/]+\|>|</?\w+>|\[/?[A-Z_]+\]")


class Design(NamedTuple):
    header: str
    ender: str
    before_answer: str
    after_answer: str
    reasoning_marks: tuple | None
    empty_reasoning: bool
    """Whether an answer without reasoning gets an empty block."""
    prompt: str
    """How far the generation prompt goes: the `header`, the `bare header` without its last space, or `reasoning`."""
    fixed_text_first: bool
    """Whether the fixed text comes before the reasoning."""
    frames_empty_answer: bool
    calls: str
    calls_first: bool
    tokens: str
    """Whether marks are `special` tokens, `added` ones, `plain` text, or `mixed`."""


def design_of(seed):
    pick = random.Random(seed).choice
    return Design(
        header=pick(HEADERS),
        ender=pick(ENDERS),
        before_answer=pick(BEFORE_ANSWER),
        after_answer=pick(AFTER_ANSWER),
        reasoning_marks=pick(REASONING_MARKS),
        empty_reasoning=pick([False, True]),
        prompt=pick(["header", "header", "bare header", "reasoning"]),
        fixed_text_first=pick([False, False, False, True]),
        frames_empty_answer=pick([False, True]),
        calls=pick(list(CALL_SYNTAXES)),
        calls_first=pick([False] * 7 + [True]),
        tokens=pick(["special", "special", "added", "plain", "mixed"]),
    )


def source_of(design):
    def text(literal):
        return "{{ " + json.dumps(literal) + " }}"

    def code(jinja):  # Jinja would trim a line break after a block
        return jinja.replace("\n", text("\n"))

    opening, closing = design.reasoning_marks or ("", "")
    reasoning = ""
    if design.reasoning_marks:
        always = design.empty_reasoning or design.prompt == "reasoning"
        reasoning = f"{{% if m.reasoning_content or {always} %}}{text(opening)}{{{{ m.reasoning_content }}}}"
        reasoning += text(closing) + "{% endif %}"
    opens_reasoning = design.reasoning_marks and design.prompt == "reasoning"
    is_first = design.fixed_text_first and not opens_reasoning
    answer = text("" if is_first else design.before_answer) + "{{ m.content }}" + text(design.after_answer)
    answer = f"{{% if m.content or {design.frames_empty_answer} %}}{answer}{{% endif %}}"
    start, one, between, end = CALL_SYNTAXES[design.calls]
    calls = "{% if m.tool_calls %}" + text(start) + "{% for c in m.tool_calls %}{% set f = c.function %}" + code(one)
    calls += "{% if not loop.last %}" + text(between) + "{% endif %}{% endfor %}" + text(end) + "{% endif %}"
    assistant = text(design.before_answer if is_first else "") + reasoning
    assistant += calls + answer if design.calls_first else answer + calls

    prompt = design.header.replace("ROLE", "assistant")
    prompt = prompt + opening if opens_reasoning else prompt.rstrip() if design.prompt == "bare header" else prompt
    return (
        "{% if tools %}Tools: {{ tools | tojson }}" + text(design.ender) + "{% endif %}"
        "{% for m in messages %}{{ " + json.dumps(design.header) + ".replace('ROLE', m.role) }}"
        "{% if m.role == 'assistant' %}" + assistant + "{% else %}{{ m.content }}{% endif %}"
        + text(design.ender) + "{% endfor %}{% if add_generation_prompt %}" + text(prompt) + "{% endif %}"
    )  # fmt: skip


def tokenizer_of(design):
    source = source_of(design)
    headers = "".join(design.header.replace("ROLE", role) for role in ("system", "user", "assistant", "tool"))
    marks = sorted(set(_TOKEN.findall(source + headers)) - {"<|endoftext|>", "<|ROLE|>", "[ROLE]"})
    generator = random.Random(source)
    kinds = dict.fromkeys(marks, design.tokens)
    if design.tokens == "mixed":
        kinds = {mark: generator.choice(["special", "added", "plain"]) for mark in marks}
    special = [mark for mark in marks if kinds[mark] == "special"]
    tokenizer = tiny_tokenizer(extra_special_tokens=special, chat_template=source)
    tokenizer.add_tokens([mark for mark in marks if kinds[mark] == "added"])
    return tokenizer

"""Checking encoded rows for anything that the model won't read as it was written, such as cut text or unknown tokens.

Each kind of problem is a remark that completes the sentence "3 rows ...". Rows are counted, so each remark warns once.
"""

import copy
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from genexp.codecs.chat.answers import special_token_pattern
from genexp.codecs.chat.sequences import TURN_BY_TURN
from genexp.codecs.chat.unread_keys import KeyAccount
from genexp.codecs.codec import Codec
from genexp.core.errors import GenexpError
from genexp.core.requests import Encoded
from genexp.data.chat_rows import IMAGE_COLUMNS
from genexp.data.conversations import split_reasoning
from genexp.data.example import Example
from genexp.data.rendering import Renderer
from genexp.data.spec import DataSpec

log = logging.getLogger(__name__)

CUT = "were cut to fit the model"
SKIPPED = "are too long for the model, and are left out"
_UNKNOWN = "have text that the tokenizer can't spell, which the model reads and writes as its unknown token"
_RARE_LETTERS = "\U00013000 \ua66e \U00010380"
_SPECIAL = "hold a special token's text, which the model reads as that token"
_NO_TOOLS = "call a tool that the model is never shown. If a column has the tools, name it with `tools`"
_UNUSED_IMAGE = "have an image that the model doesn't get. If it should, use a vision model and set `image`"


@dataclass
class Findings:
    """How many rows each remark applies to, and the origin of the first of them."""

    rows: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    unknown_tokens: int = 0
    max_length: int | None = None
    """The data's own limit. If there is one, it is what long rows don't fit, and not the model."""

    def add(self, remark: str, where: str) -> None:
        self.rows[remark] += 1
        self.first.setdefault(remark, where)

    def update(self, later: "Findings") -> None:
        """Add the findings of rows that come later in the data."""
        self.rows += later.rows
        self.first = later.first | self.first
        self.unknown_tokens += later.unknown_tokens

    def warnings(self, where: str) -> list[str]:
        wording = {
            _UNKNOWN: f"{_UNKNOWN} ({self.unknown_tokens} unknown tokens)",
            SKIPPED: f"{too_long_for(self.max_length)}, and are left out",
        }
        if self.max_length:
            wording[CUT] = f"were cut to fit `max_length` ({self.max_length} tokens)"
        return [
            f"{where}: {count} rows {wording.get(remark, remark)}; the first is {self.first[remark]}."
            for remark, count in self.rows.items()
            if remark != TURN_BY_TURN
        ]


def too_long_for(max_length: int | None) -> str:
    """Return the words that follow "3 rows", for data with this `max_length`."""
    return f"don't fit `max_length` ({max_length} tokens)" if max_length else "are too long for the model"


class Audit:
    """Collects the `findings` for one dataset. Call `note` for each row."""

    def __init__(self, codec: Codec, spec: DataSpec) -> None:
        self._codec = codec
        self._render = Renderer(spec)
        # A conversation's reasoning may be written between the family's own tokens.
        marks = (codec.chat.reasoning.open, codec.chat.reasoning.close) if spec.messages or spec.chat else ()
        self._special = special_token_pattern(codec.tokenizer, codec.image_token, *marks)
        self._unknown_id = _unknown_token_id(codec)
        self._keys = KeyAccount(codec.chat.template)
        self.findings = Findings(max_length=spec.max_length)

    def afresh(self) -> "Audit":
        """Return a copy with no findings, which shares what this audit has learned of the template."""
        audit = copy.copy(self)
        audit.findings = Findings(max_length=self.findings.max_length)
        return audit

    def note(self, example: Example, sequences: Iterable[Encoded]) -> None:
        """Record the remarks that apply to a row and its sequences. Raise if the model can't take the row at all."""
        self._note_special_token(example)
        sequences = list(sequences)
        has_loss = any(sequence.labels is not None for sequence in sequences)
        remarks = [*example.remarks, *self._keys.settle(example, has_loss), *self._check_calls(example)]
        if example.messages and not example.image and any(example.row.get(name) for name in IMAGE_COLUMNS[:2]):
            remarks.append(_UNUSED_IMAGE)
        for sequence in sequences:
            remarks += sequence.notes
            if sequence.cut:
                remarks.append(SKIPPED if example.spec.too_long == "skip" else CUT)
            tokens = self._all_tokens(sequence)
            self._check_vocabulary(tokens, example)
            if unknown_count := int(np.count_nonzero(tokens == self._unknown_id)):
                remarks.append(_UNKNOWN)
                self.findings.unknown_tokens += unknown_count
        for remark in dict.fromkeys(remarks):  # A row counts once for each remark.
            self.findings.add(remark, example.origin)

    def _note_special_token(self, example: Example) -> None:
        """Only the row's cells are searched, because a special token in a template is there on purpose."""
        for text in _texts_in(self._render.inputs(example)):
            if match := self._special.search(text):
                self.findings.add(_SPECIAL, f"{match[0]} in {example.origin}")
                return

    def _all_tokens(self, sequence: Encoded) -> np.ndarray:
        """Return the input's tokens, followed by the target's where a separate decoder writes that."""
        has_separate_target = not self._codec.continues_prompt and self._codec.kind != "classifier"
        target = sequence.labels if has_separate_target else None
        return np.concatenate([sequence.ids, [] if target is None else target]).astype(np.int64)

    def _check_calls(self, example: Example) -> list[str]:
        """Refuse a call that a turn holds twice. Return a remark if the model calls a tool that it was never shown."""
        turns = list(example.messages or ())
        if example.answer:
            turns.append(example.answer)
        calling = [turn for turn in turns if "tool_calls" in turn]
        for turn in calling:
            words = split_reasoning(turn["content"])[1]
            calls_in_text = self._codec.answers.calls(words, example.tools or ()).calls if words else []
            if any(call["function"] in calls_in_text for call in turn["tool_calls"]):
                raise GenexpError(
                    f"{example.origin}: a turn has the same call in its text and in `tool_calls`, "
                    "so the chat template would write it twice. Remove one of them."
                )
        has_remark_on_tools = any("`tools" in remark for remark in example.remarks)
        if example.tools or not calling or has_remark_on_tools:
            return []
        # The tools may be described in the system turn or in a question.
        prompt_text = "".join(str(turn) for turn in turns if turn["role"] not in ("assistant", "tool"))
        names = [call["function"]["name"] for turn in calling for call in turn["tool_calls"]]
        return [] if all(name in prompt_text for name in names) else [_NO_TOOLS]

    def _check_vocabulary(self, tokens: np.ndarray, example: Example) -> None:
        size = self._codec.vocabulary_size
        if not size or example.image:
            return
        highest = int(tokens.max(initial=0))
        if highest >= size:
            token = self._codec.tokenizer.convert_ids_to_tokens(highest)
            raise GenexpError(
                f"{example.origin}: the model has no embedding for {token!r}. List it in `model.added_tokens`."
            )


def _unknown_token_id(codec: Codec) -> int | None:
    """Return the token that replaces text which the tokenizer can't spell, or None if it can spell anything."""
    unknown_id: int | None = codec.tokenizer.unk_token_id
    # A tokenizer that can spell anything may still name an unknown token, which a template is free to write.
    is_used = unknown_id in codec.tokenizer.encode(_RARE_LETTERS, add_special_tokens=False)
    return unknown_id if is_used and unknown_id not in (codec.eos_id, codec.tokenizer.bos_token_id) else None


def findings_without_a_model(examples: Iterable[Example]) -> Findings:
    """Return the findings for rows with saved answers, which are scored with no tokenizer or chat template."""
    findings = Findings()
    keys = KeyAccount(None)
    for example in examples:
        for remark in dict.fromkeys((*example.remarks, *keys.settle(example, has_loss=False))):
            findings.add(remark, example.origin)
    return findings


def warn_of_unused_keys(spec: DataSpec, codec: Codec, where: str) -> None:
    unused = {
        "separator": spec.separator != " " and not spec.fewshot and (spec.chat or spec.messages),
        "packing": not spec.packing and (spec.prompt or spec.target or spec.messages or spec.label or spec.chosen),
        "text": spec.text and (spec.prompt or spec.messages),
        "text_pair": spec.text_pair and codec.kind != "classifier",
        "source_language": spec.source_language and codec.kind != "seq2seq",
        "target_language": spec.target_language and codec.kind != "seq2seq",
    }
    for key, is_unused in unused.items():
        if is_unused:
            log.warning("%s: `%s` has no effect with these fields and a %s model.", where, key, codec.kind)


def _texts_in(value: Any) -> Iterator[str]:
    """Yield every string in a value of nested lists and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)

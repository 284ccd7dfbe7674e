"""Warning of data that the model won't read as it was written."""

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
    """How many rows each remark applies to, and the first."""

    rows: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)
    unknown_tokens: int = 0

    def add(self, remark: str, where: str) -> None:
        self.rows[remark] += 1
        self.first.setdefault(remark, where)

    def update(self, later: "Findings") -> None:
        self.rows += later.rows
        self.first = later.first | self.first
        self.unknown_tokens += later.unknown_tokens

    def warnings(self, where: str) -> list[str]:
        totals = {_UNKNOWN: f" ({self.unknown_tokens} unknown tokens)"}
        return [
            f"{where}: {count} rows {remark}{totals.get(remark, '')}; the first is {self.first[remark]}."
            for remark, count in self.rows.items()
            if remark != TURN_BY_TURN
        ]


class Audit:
    def __init__(self, codec: Codec, spec: DataSpec) -> None:
        self._codec, self._render = codec, Renderer(spec)
        # A conversation's reasoning may be written between the family's own tokens.
        marks = codec.chat.reasoning[:2] if spec.messages or spec.chat else ()
        self._special = special_token_pattern(codec.tokenizer, codec.image_token, *marks)
        unknown = codec.tokenizer.unk_token_id
        # A tokenizer that can spell anything may still name an unknown token, which a template is free to write.
        is_used = unknown in codec.tokenizer.encode(_RARE_LETTERS, add_special_tokens=False)
        self._unknown = unknown if is_used and unknown not in (codec.eos_id, codec.tokenizer.bos_token_id) else None
        self._keys = KeyAccount(codec.chat.template)
        self.findings = Findings()

    def afresh(self) -> "Audit":
        other = copy.copy(self)
        other.findings = Findings()
        return other

    def note(self, example: Example, sequences: Iterable[Encoded]) -> None:
        """Only cells are searched for special tokens: one in a template is there on purpose."""
        if found := next(filter(None, map(self._special.search, _texts_in(self._render.inputs(example)))), None):
            self.findings.add(_SPECIAL, f"{found[0]} in {example.origin}")
        sequences = list(sequences)
        has_loss = any(sequence.labels is not None for sequence in sequences)
        remarks = dict.fromkeys((*example.remarks, *self._keys.settle(example, has_loss), *self._check_calls(example)))
        if example.messages and not example.image and any(example.row.get(name) for name in IMAGE_COLUMNS[:2]):
            remarks[_UNUSED_IMAGE] = None
        for each in sequences:
            remarks |= dict.fromkeys(each.notes)
            if each.cut:
                remarks[SKIPPED if example.spec.too_long == "skip" else CUT] = None
            target = None if self._codec.continues_prompt or self._codec.kind == "classifier" else each.labels
            tokens = np.concatenate([each.ids, [] if target is None else target]).astype(np.int64)
            self._check_vocabulary(tokens, example)
            if unknown := int(np.count_nonzero(tokens == self._unknown)):
                remarks[_UNKNOWN] = None
                self.findings.unknown_tokens += unknown
        for remark in remarks:
            self.findings.add(remark, example.origin)

    def _check_calls(self, example: Example) -> list[str]:
        """Refuse a call that a turn holds twice. Return a remark if the model calls a tool that it was never shown."""
        turns = (*(example.messages or ()), *([example.answer] if example.answer else []))
        calling = [turn for turn in turns if "tool_calls" in turn]
        for turn in calling:
            said = split_reasoning(turn["content"])[1]
            in_text = self._codec.answers.calls(said, example.tools or ()).calls if said else []
            if any(call["function"] in in_text for call in turn["tool_calls"]):
                raise GenexpError(
                    f"{example.origin}: a turn has the same call in its text and in `tool_calls`, "
                    "so the chat template would write it twice. Remove one of them."
                )
        if example.tools or not calling or any("`tools" in remark for remark in example.remarks):
            return []
        told = "".join(str(turn) for turn in turns if turn["role"] not in ("assistant", "tool"))
        names = [call["function"]["name"] for turn in calling for call in turn["tool_calls"]]
        return [] if all(name in told for name in names) else [_NO_TOOLS]

    def _check_vocabulary(self, tokens: np.ndarray, example: Example) -> None:
        size = self._codec.vocabulary_size
        if size and not example.image and (highest := int(tokens.max(initial=0))) >= size:
            token = self._codec.tokenizer.convert_ids_to_tokens(highest)
            raise GenexpError(
                f"{example.origin}: the model has no embedding for {token!r}. List it in `model.added_tokens`."
            )


def findings_without_a_model(examples: Iterable[Example]) -> Findings:
    """What there is to say of rows whose answers are saved, and which no template renders."""
    findings, keys = Findings(), KeyAccount(None)
    for example in examples:
        for remark in dict.fromkeys((*example.remarks, *keys.settle(example, has_loss=False))):
            findings.add(remark, example.origin)
    return findings


def warn_of_unused_keys(spec: DataSpec, codec: Codec, where: str) -> None:
    unused = {
        "separator": spec.separator != " " and not spec.fewshot and (spec.chat or spec.messages),
        "packing": not spec.packing and (spec.target or spec.messages or spec.label),
        "text": spec.text and (spec.prompt or spec.messages),
        "text_pair": spec.text_pair and codec.kind != "classifier",
        "source_language": spec.source_language and codec.kind != "seq2seq",
        "target_language": spec.target_language and codec.kind != "seq2seq",
    }
    for key in filter(unused.get, unused):
        log.warning("%s: `%s` has no effect with these fields and a %s model.", where, key, codec.kind)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(each)

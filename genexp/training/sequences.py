"""From training examples to the sequences that carry loss."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO

import numpy as np

from genexp.codecs.audit import Audit, Findings
from genexp.codecs.causal import CausalCodec
from genexp.codecs.codec import Codec
from genexp.codecs.encoders import ClassifierCodec
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.data.chat_rows import IMAGE_COLUMNS
from genexp.data.example import Example
from genexp.data.images import check_image
from genexp.data.labels import LEFT_UNLABELLED, UNLABELLED, as_number, class_names, label_names, minus_one_is_a_class
from genexp.data.loading import iter_examples, with_default_columns
from genexp.data.overlap import training_keys
from genexp.data.spec import CAPTION_COLUMNS, DataSpec, label_columns
from genexp.models.blueprint import DataLabels
from genexp.runs.config import RunConfig
from genexp.training.parallel import in_batches

_LONGEST_DEFAULT_BLOCK = 1024


def streamed(spec: DataSpec) -> Iterator[Example]:
    """Shuffling all the rows would hold them in memory, so that is left to the prepared file."""
    return iter_examples(replace(spec, shuffle=spec.shuffle and bool(spec.limit)))


def training_sequences(
    spec: DataSpec, codec: Codec, audit: Audit | None = None, keys: IO[bytes] | None = None
) -> Iterator[Encoded]:
    """`keys` gets what is needed to find an evaluation's rows among these."""
    spec = with_usual_columns(spec, codec)
    audit = audit or Audit(codec, spec)
    if isinstance(codec, ClassifierCodec):
        if not (spec.label and (spec.text or spec.prompt)):
            raise GenexpError("a classifier trains on `text` and `label`")
    elif not (spec.target or spec.messages):
        if spec.text and not spec.prompt and isinstance(codec, CausalCodec) and not spec.image:
            return _blocks(_encoded(spec, codec, audit, keys), _block_size(spec, codec), spec.packing)
        plain_text = ", or `text`" if isinstance(codec, CausalCodec) else ""
        raise GenexpError(f"a {codec.kind} model trains on `prompt` and `target`, or `messages`{plain_text}")
    return _encoded(spec, codec, audit, keys)


@contextmanager
def training_key_file(spec: DataSpec, codec: Codec) -> Iterator[Path]:
    """What `training_sequences` writes to `keys`, with nothing tokenised."""
    with tempfile.NamedTemporaryFile() as keys:
        for part in spec.parts:
            keys.writelines(map(training_keys, streamed(with_usual_columns(part.spec, codec))))
        keys.flush()
        yield Path(keys.name)


def labels_in(config: RunConfig) -> DataLabels | None:
    """The classes in labelled training data: numbers by value, and names in alphabetical order."""
    classifies = any(each.model_kinds == ("classifier",) for each in config.evaluators.values())
    specs = [part.spec for part in config.data.parts]
    specs = list(map(_with_label_columns, specs)) if classifies or config.model.kind == "classifier" else specs
    if any(not spec.label or spec.target or spec.messages for spec in specs):
        return None
    names: set[str] = set()
    several = False
    for example in itertools.chain.from_iterable(map(streamed, specs)):
        several |= isinstance(example.label, list)
        if declared := class_names(example.label):
            return DataLabels(list(declared), several, numbered=True)
        names.update(label_names(example.label))
    values = [as_number(name) for name in names]
    if not several and None not in values and any(each and not each.is_integer() for each in values):
        return DataLabels(sorted(names), several, scores=True)
    if not minus_one_is_a_class(names):
        names.discard(UNLABELLED)
    if names and all(name.isdecimal() and name == str(int(name)) for name in names):
        return DataLabels(sorted(names, key=int), several)
    return DataLabels(sorted(names), several)


def with_usual_columns(spec: DataSpec, codec: Codec) -> DataSpec:
    if codec.kind == "classifier" and not spec.messages:
        return _with_label_columns(spec)
    if not (spec.messages or spec.prompt or spec.target or spec.text):
        spec = with_default_columns(spec, {"messages": ("messages",)})
    if codec.kind == "vision" and spec.messages:
        return with_default_columns(spec, {"image": IMAGE_COLUMNS[:2]})
    if codec.kind == "vision" and not spec.text:
        return with_default_columns(spec, CAPTION_COLUMNS)
    return spec if spec.messages or spec.prompt or spec.target else with_default_columns(spec, {"text": ("text",)})


def _with_label_columns(spec: DataSpec) -> DataSpec:
    return with_default_columns(spec, label_columns(spec))


def _encoded(spec: DataSpec, codec: Codec, audit: Audit, keys: IO[bytes] | None) -> Iterator[Encoded]:
    def encode(examples: list[Example]) -> tuple[list[Encoded], Findings, bytes]:
        own = audit.afresh()
        encoded = [_sequences_of(example, codec, own) for example in examples]
        asked = b"".join(map(training_keys, itertools.compress(examples, encoded))) if keys else b""
        return list(itertools.chain.from_iterable(encoded)), own.findings, asked

    examples = streamed(spec)
    if spec.rows is not None:  # or each batch would take all the rows along to its process
        light = replace(spec, rows=None)
        examples = (replace(each, spec=light) for each in examples)
    for sequences, findings, asked in in_batches(encode, examples):
        if keys:
            keys.write(asked)
        audit.findings.update(findings)
        yield from sequences


def _sequences_of(example: Example, codec: Codec, audit: Audit) -> list[Encoded]:
    """One per reference, as captioning data expects. A plain text's is whole, and not yet in blocks."""
    spec = example.spec
    if isinstance(codec, ClassifierCodec):
        if codec.is_unlabelled(example):
            audit.findings.add(LEFT_UNLABELLED, example.origin)
            return []
        sequences = [codec.labelled(example)]
    elif isinstance(codec, CausalCodec) and not (spec.target or spec.messages):
        sequences = [Encoded(ids=np.asarray(codec.document(example), dtype=np.int32), origin=example.origin)]
    elif not example.references:
        raise GenexpError(f"{example.origin}: the conversation must end with the assistant's answer")
    else:
        for image in example.images:
            check_image(image, example.origin)
        sequences = [each for target in example.references for each in codec.pairs(example, target, training=True)]
    audit.note(example, sequences)
    return [each for each in sequences if not (each.cut and spec.too_long == "skip")]


def _block_size(spec: DataSpec, codec: Codec) -> int:
    longest = codec.max_length(Example(index=0, origin=spec.source, spec=spec, row={}))
    return longest if spec.max_length else min(longest, _LONGEST_DEFAULT_BLOCK)


def _blocks(documents: Iterable[Encoded], size: int, packing: bool) -> Iterator[Encoded]:
    """A long text goes on in the next block, so nothing is cut off."""
    pending, origin = np.empty(0, np.int32), ""

    def block(ids: np.ndarray) -> Iterator[Encoded]:
        if len(ids) > 1:  # a lone token has nothing to be predicted from
            yield Encoded(ids=ids, labels=np.concatenate([[IGNORED_LABEL], ids[1:]]), origin=origin)

    for document in documents:
        origin = origin if len(pending) else document.origin
        pending = np.concatenate([pending, document.ids])
        end = len(pending) - len(pending) % size if packing else len(pending)
        for start in range(0, end, size):
            yield from block(pending[start : start + size])
            origin = document.origin
        pending = pending[end:]
    yield from block(pending)

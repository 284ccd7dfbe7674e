"""Turning training examples into token sequences with labels, and finding a classifier's classes in them."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, TypeVar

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
from genexp.data.trl_columns import with_pair_columns, with_prompt_columns
from genexp.models.blueprint import DataLabels
from genexp.runs.config import RunConfig
from genexp.training.parallel import in_batches

T = TypeVar("T")

_LONGEST_DEFAULT_BLOCK = 1024


def streamed(spec: DataSpec) -> Iterator[Example]:
    """Stream the examples, shuffled only if a `limit` samples from them.

    Shuffling all the rows would hold them in memory, so that is done later, on the tokenised file.
    """
    return iter_examples(replace(spec, shuffle=spec.shuffle and bool(spec.limit)))


def training_sequences(
    spec: DataSpec, codec: Codec, audit: Audit | None = None, keys: IO[bytes] | None = None
) -> Iterator[Encoded]:
    """Return the tokenised sequences to train on.

    The rows' overlap keys, which show whether an evaluation's rows are in the training data, are written to `keys`.
    """
    spec = with_usual_columns(spec, codec)
    audit = audit or Audit(codec, spec)
    if isinstance(codec, ClassifierCodec):
        if not (spec.label and (spec.text or spec.prompt)):
            raise GenexpError("a classifier trains on `text` and `label`")
    elif not (spec.target or spec.messages):
        is_plain_text = spec.text and not spec.prompt and not spec.image
        if is_plain_text and isinstance(codec, CausalCodec):
            documents = encoded_examples(spec, codec, audit, keys, sequences_of)
            return packed_blocks(documents, block_size_of(spec, codec), spec.packing)
        plain_text = ", or `text`" if isinstance(codec, CausalCodec) else ""
        raise GenexpError(f"a {codec.kind} model trains on `prompt` and `target`, or `messages`{plain_text}")
    return encoded_examples(spec, codec, audit, keys, sequences_of)


@contextmanager
def training_key_file(spec: DataSpec, codec: Codec, method: str = "sft") -> Iterator[Path]:
    """Yield a temporary file with the training rows' overlap keys, without tokenising anything."""
    with tempfile.NamedTemporaryFile() as keys:
        for part in spec.parts:
            keys.writelines(map(training_keys, streamed(with_usual_columns(part.spec, codec, method))))
        keys.flush()
        yield Path(keys.name)


def labels_in(config: RunConfig) -> DataLabels | None:
    """Return the classes in the training data, or None if it isn't data for a classifier.

    Classes keep the order that the dataset declares. Otherwise numbers are sorted by value, and names alphabetically.
    """
    evaluates_classifier = any(evaluator.model_kinds == ("classifier",) for evaluator in config.evaluators.values())
    specs = [part.spec for part in config.data.parts]
    if evaluates_classifier or config.model.kind == "classifier":
        specs = [_with_label_columns(spec) for spec in specs]
    if any(not spec.label or spec.target or spec.messages for spec in specs):
        return None
    names: set[str] = set()
    is_multi_label = False
    for example in itertools.chain.from_iterable(map(streamed, specs)):
        is_multi_label |= isinstance(example.label, list)
        if declared := class_names(example.label):
            return DataLabels(list(declared), is_multi_label, numbered=True)
        names.update(label_names(example.label))
    values = [as_number(name) for name in names]
    has_fractions = any(value is not None and not value.is_integer() for value in values)
    if has_fractions and None not in values and not is_multi_label:
        return DataLabels(sorted(names), is_multi_label, scores=True)
    if not minus_one_is_a_class(names):
        names.discard(UNLABELLED)
    if names and all(name.isdecimal() and name == str(int(name)) for name in names):
        return DataLabels(sorted(names, key=int), is_multi_label)
    return DataLabels(sorted(names), is_multi_label)


def with_usual_columns(spec: DataSpec, codec: Codec, method: str = "sft") -> DataSpec:
    """Return the spec with the conventional column names for this model and method, where the user named none."""
    if method == "dpo" or spec.chosen:
        return with_pair_columns(spec)
    if method == "grpo":
        return with_prompt_columns(spec)
    if codec.kind == "classifier" and not spec.messages:
        return _with_label_columns(spec)
    if not (spec.messages or spec.prompt or spec.target or spec.text):
        spec = with_default_columns(spec, {"messages": ("messages",)})
    if codec.kind == "vision" and spec.messages:
        return with_default_columns(spec, {"image": IMAGE_COLUMNS[:2]})
    if codec.kind == "vision" and not spec.text:
        return with_default_columns(spec, CAPTION_COLUMNS)
    if spec.messages or spec.prompt or spec.target:
        return spec
    return with_default_columns(spec, {"text": ("text",)})


def _with_label_columns(spec: DataSpec) -> DataSpec:
    return with_default_columns(spec, label_columns(spec))


def encoded_examples(
    spec: DataSpec,
    codec: Codec,
    audit: Audit,
    keys: IO[bytes] | None,
    encode_one: Callable[[Example, Codec, Audit], list[T]],
) -> Iterator[T]:
    """Yield all that `encode_one` makes of each example, using several cores."""

    def encode(examples: list[Example]) -> tuple[list[T], Findings, bytes]:
        """Return a batch's sequences, findings and overlap keys. This may run in a worker process."""
        batch_audit = audit.afresh()
        sequences: list[T] = []
        batch_keys = []
        for example in examples:
            example_sequences = encode_one(example, codec, batch_audit)
            sequences += example_sequences
            if keys and example_sequences:
                batch_keys.append(training_keys(example))
        return sequences, batch_audit.findings, b"".join(batch_keys)

    examples = streamed(spec)
    if spec.rows is not None:
        # An example refers to its spec, so inline rows would all be pickled with every batch that goes to a worker.
        spec_without_rows = replace(spec, rows=None)
        examples = (replace(example, spec=spec_without_rows) for example in examples)
    for sequences, findings, batch_keys in in_batches(encode, examples):
        if keys:
            keys.write(batch_keys)
        audit.findings.update(findings)
        yield from sequences


def sequences_of(example: Example, codec: Codec, audit: Audit) -> list[Encoded]:
    """Return an example's sequences, for every one of its references. Plain text is not yet cut into blocks."""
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
        sequences = []
        for target in example.references:
            sequences.extend(codec.pairs(example, target, training=True))
    audit.note(example, sequences)
    if spec.too_long == "skip":
        return [sequence for sequence in sequences if not sequence.cut]
    return sequences


def block_size_of(spec: DataSpec, codec: Codec) -> int:
    longest = codec.max_length(Example(index=0, origin=spec.source, spec=spec, row={}))
    return longest if spec.max_length else min(longest, _LONGEST_DEFAULT_BLOCK)


def packed_blocks(documents: Iterable[Encoded], size: int, packing: bool) -> Iterator[Encoded]:
    """Cut documents into blocks of at most `size` tokens. A long document continues in the next block.

    With `packing`, the next document fills up a partial block. A block's origin is that of its first token.
    """
    pending = np.empty(0, np.int32)
    origin = ""
    for document in documents:
        if len(pending) == 0:
            origin = document.origin
        pending = np.concatenate([pending, document.ids])
        held_back = len(pending) % size if packing else 0
        end = len(pending) - held_back
        for start in range(0, end, size):
            yield from _labelled_block(pending[start : start + size], origin)
            origin = document.origin
        pending = pending[end:]
    yield from _labelled_block(pending, origin)


def _labelled_block(ids: np.ndarray, origin: str) -> Iterator[Encoded]:
    """Yield the block with its labels, or nothing for a lone token, which has no context to be predicted from."""
    if len(ids) > 1:
        yield Encoded(ids=ids, labels=np.concatenate([[IGNORED_LABEL], ids[1:]]), origin=origin)

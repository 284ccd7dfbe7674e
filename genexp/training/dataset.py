"""Training data: tokenised once into a memory-mapped file that every rank shares."""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from filelock import FileLock

from genexp.codecs.audit import audited
from genexp.codecs.causal import CausalCodec
from genexp.codecs.codec import Codec, Inputs
from genexp.codecs.encoders import ClassifierCodec
from genexp.core import files, ranks
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.core.version import __version__
from genexp.data.cache import cache_folder
from genexp.data.example import Example
from genexp.data.images import check_image
from genexp.data.labels import class_names, label_names
from genexp.data.loading import few_shot_source, iter_examples, with_default_columns
from genexp.data.sources import content_hash, file_hash
from genexp.data.spec import CAPTION_COLUMNS, DataSpec, label_columns
from genexp.models.blueprint import DataLabels
from genexp.runs.config import RunConfig

log = logging.getLogger(__name__)

_LONGEST_DEFAULT_BLOCK = 1024
_ROWS_PER_WRITE = 512
_ARRAYS = ("ids", "labels", "type_ids")
_SCHEMA = pa.schema(
    [(name, pa.list_(pa.int32())) for name in _ARRAYS]
    + [(name, pa.string()) for name in ("image", "image_text", "origin")]
    + [("image_text_tokens", pa.int32()), ("chat", pa.bool_()), ("length", pa.int32())]
)


@dataclass(frozen=True)
class TrainingData:
    rows: datasets.Dataset
    fingerprint: str
    counts: dict[str, int]


@dataclass(frozen=True)
class Collator:
    codec: Codec

    def __call__(self, rows: Sequence[dict[str, Any]]) -> Inputs:
        return self.codec.training_inputs([_from_row(row) for row in rows])


def prepare_dataset(spec: DataSpec, codec: Codec) -> TrainingData:
    spec = _with_usual_columns(spec, codec)
    fingerprint = ranks.from_first(_fingerprint(spec) if ranks.rank() == 0 else "")
    path = cache_folder("training") / f"{_cache_key(spec, codec, fingerprint)}.arrow"
    # The first rank to get here does the work. The others wait on a lock, which unlike a collective can't time out.
    with FileLock(path.with_suffix(".lock")):
        if not (path.exists() and path.with_suffix(".json").exists()) or _lost_its_images(path):
            _write(spec, codec, path)
    notes = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    for warning in notes["warnings"]:
        log.warning("%s", warning)
    rows = datasets.Dataset.from_file(str(path))
    if spec.shuffle and not spec.limit:
        rows = rows.shuffle(spec.seed, keep_in_memory=True)
    return TrainingData(rows, fingerprint, {"train_rows": len(rows), "train_too_long": notes["too_long"]})


def training_sequences(spec: DataSpec, codec: Codec) -> Iterator[Encoded]:
    spec = _with_usual_columns(spec, codec)
    # Shuffling all the rows would hold them in memory, so that is left to the prepared file.
    examples = audited(iter_examples(replace(spec, shuffle=spec.shuffle and bool(spec.limit))), codec, "data")
    if isinstance(codec, ClassifierCodec):
        if not (spec.label and (spec.text or spec.prompt)):
            raise GenexpError("a classifier trains on `text` and `label`")
        return (replace(codec.prompt(each), labels=np.asarray(codec.class_positions(each))) for each in examples)
    if spec.target or spec.messages:
        return (sequence for each in examples for sequence in _pairs(each, codec))
    if spec.text and not spec.prompt and isinstance(codec, CausalCodec) and not spec.image:
        return _blocks(examples, codec)
    plain_text = ", or `text`" if isinstance(codec, CausalCodec) else ""
    raise GenexpError(f"a {codec.kind} model trains on `prompt` and `target`, or `messages`{plain_text}")


def labels_in(config: RunConfig) -> DataLabels | None:
    """The classes in labelled training data: numbers by value, from 0, and names in alphabetical order."""
    classifies = any(each.model_kinds == ("classifier",) for each in config.evaluators.values())
    spec = _with_label_columns(config.data) if classifies or config.model.kind == "classifier" else config.data
    if not spec.label or spec.target or spec.messages:
        return None
    names: set[str] = set()
    several = False
    for example in iter_examples(replace(spec, shuffle=spec.shuffle and bool(spec.limit))):
        several |= isinstance(example.label, list)
        if declared := class_names(example.label):
            return DataLabels(list(declared), several, numbered=True)
        names.update(label_names(example.label))
    if all(name.isdecimal() and name == str(int(name)) for name in names):
        numbers = sorted(map(int, names))
        return DataLabels([str(each) for each in (range(numbers[-1] + 1) if numbers[0] == 0 else numbers)], several)
    return DataLabels(sorted(names), several)


def _with_usual_columns(spec: DataSpec, codec: Codec) -> DataSpec:
    if spec.messages:
        return spec
    if codec.kind == "vision" and not spec.text:
        return with_default_columns(spec, CAPTION_COLUMNS)
    if codec.kind == "classifier":
        return _with_label_columns(spec)
    if spec.prompt or spec.target or spec.text:
        return spec
    chat = with_default_columns(spec, {"messages": ("messages",)})
    return chat if chat.messages else with_default_columns(spec, {"text": ("text",)})


def _with_label_columns(spec: DataSpec) -> DataSpec:
    return with_default_columns(spec, label_columns(spec))


def _pairs(example: Example, codec: Codec) -> Iterator[Encoded]:
    """One sequence per reference, as captioning data expects."""
    if not example.references:
        raise GenexpError(f"{example.origin}: the conversation must end with the assistant's answer")
    if example.image:
        check_image(example.image, example.origin)
    return (codec.pair(example, target, training=True) for target in example.references)


def _blocks(examples: Iterable[Example], codec: CausalCodec) -> Iterator[Encoded]:
    """Plain text in blocks. A long text goes on in the next block, so nothing is cut off."""
    pending: list[int] = []
    origin = ""

    def block(ids: list[int]) -> Iterator[Encoded]:
        if len(ids) > 1:  # a lone token has nothing to be predicted from
            yield Encoded(ids=np.asarray(ids), labels=np.asarray([IGNORED_LABEL, *ids[1:]]), origin=origin)

    for example in examples:
        size = (
            codec.max_length(example)
            if example.spec.max_length
            else min(codec.max_length(example), _LONGEST_DEFAULT_BLOCK)
        )
        origin = origin if pending else example.origin
        pending += codec.document(example)
        end = len(pending) - len(pending) % size if example.spec.packing else len(pending)
        for start in range(0, end, size):
            yield from block(pending[start : start + size])
            origin = example.origin
        pending = pending[end:]
    yield from block(pending)


def _fingerprint(spec: DataSpec) -> str:
    digest = hashlib.sha256(content_hash(spec).encode())
    if shots := few_shot_source(spec):
        digest.update(content_hash(shots).encode())
    if spec.image:
        for example in iter_examples(replace(spec, shuffle=spec.shuffle and bool(spec.limit))):
            digest.update((file_hash(example.image) if example.image and example.image.is_file() else "-").encode())
    return digest.hexdigest()[:16]


def _cache_key(spec: DataSpec, codec: Codec, fingerprint: str) -> str:
    tokenizer = codec.tokenizer
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    vocabulary = {**backend, "truncation": None, "padding": None} if backend else tokenizer.get_vocab()
    parts = [
        (__version__, fingerprint, str(Path.cwd()), dataclasses.asdict(spec)),
        (type(codec).__name__, codec.context_length, codec.config.to_dict()),
        (vocabulary, tokenizer.special_tokens_map, tokenizer.truncation_side),
        (tokenizer.chat_template, codec.processor.chat_template),
    ]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _lost_its_images(path: Path) -> bool:
    """Embedded images lie in another part of the cache, which may have been cleared by itself."""
    with pa.memory_map(str(path)) as source:
        image = pa.ipc.open_stream(source).read_next_batch()["image"][0].as_py()
    return image is not None and not Path(image).exists()


class _Warnings(logging.Handler):
    """Keeps what the readers warn of, so that a run that finds the cache is told too."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _write(spec: DataSpec, codec: Codec, path: Path) -> None:
    log.info("Tokenising %s into %s", spec.source, path)
    partial, warnings = path.with_suffix(".partial"), _Warnings()
    too_long, first_cut = 0, ""
    logging.getLogger("genexp").addHandler(warnings)
    try:
        sequences = training_sequences(spec, codec)
        with pa.OSFile(str(partial), "wb") as sink, pa.ipc.new_stream(sink, _SCHEMA) as writer:
            while batch := list(itertools.islice(sequences, _ROWS_PER_WRITE)):
                writer.write_batch(pa.RecordBatch.from_pylist([_to_row(each) for each in batch], _SCHEMA))
                cut = [each.origin for each in batch if each.cut]
                too_long, first_cut = too_long + len(cut), first_cut or next(iter(cut), "")
        partial.replace(path)
    except OSError as error:
        raise files.write_error(path, error) from error
    finally:
        logging.getLogger("genexp").removeHandler(warnings)
        partial.unlink(missing_ok=True)
    if too_long:
        warnings.messages.append(f"data: {too_long} rows were cut to fit the model; the first is {first_cut}.")
    files.write_json(path.with_suffix(".json"), {"too_long": too_long, "warnings": warnings.messages})


def _to_row(sequence: Encoded) -> dict[str, Any]:
    row = {name: getattr(sequence, name, None) for name in _SCHEMA.names}
    return row | _arrays(row) | {"image": sequence.image and str(sequence.image), "length": len(sequence.ids)}


def _from_row(row: dict[str, Any]) -> Encoded:
    values = {name: value for name, value in row.items() if name != "length"}
    values |= _arrays(row) | {"image": row["image"] and Path(row["image"])}
    return Encoded(**values)


def _arrays(row: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(row[name], dtype=np.int32) for name in _ARRAYS if row[name] is not None}

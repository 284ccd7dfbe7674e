"""Training data, tokenised once into a cached Arrow file that every rank memory-maps.

Two files lie beside it: `.keys` identifies the rows, for finding overlap with evaluation data, and `.json` holds the
counts and warnings from tokenising.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from genexp.codecs.audit import CUT, SKIPPED, Audit, warn_of_unused_keys
from genexp.codecs.codec import Codec, Inputs
from genexp.core import files, ranks
from genexp.core.errors import GenexpError, under_key
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.core.version import __version__
from genexp.data.cache import cache_folder
from genexp.data.loading import few_shot_source
from genexp.data.sources import content_hash, file_hash
from genexp.data.spec import DataSpec, MixPart
from genexp.training.sequences import streamed, training_sequences, with_usual_columns

log = logging.getLogger(__name__)

_ROWS_PER_WRITE = 512
_INTEGER_ARRAYS = ("ids", "labels", "type_ids")
_SCHEMA = pa.schema(
    [(name, pa.list_(pa.int32())) for name in _INTEGER_ARRAYS]
    + [
        ("image", pa.string()),
        ("image_text", pa.string()),
        ("origin", pa.string()),
        ("more_images", pa.list_(pa.string())),
        ("scores", pa.list_(pa.float32())),  # Labels that are floats go here, because `labels` holds integers.
        ("image_text_tokens", pa.int32()),
        ("chat", pa.bool_()),
        ("length", pa.int32()),
    ]
)


@dataclass(frozen=True)
class TrainingData:
    rows: datasets.Dataset
    fingerprint: str
    counts: dict[str, int]
    key_files: list[Path]
    parts: list[tuple[int, float]]
    """The row count and the weight of each dataset in the mix. The datasets lie one after another in `rows`."""

    @property
    def has_conversations(self) -> bool:
        return bool(pc.any(self.rows.data.column("chat")).as_py())

    def labelled_tokens(self) -> set[int]:
        """The ids of the tokens that carry loss in any row."""
        token_ids: set[int] = set()
        for chunk in self.rows.data.column("labels").chunks:
            token_ids.update(pc.unique(chunk.flatten()).to_pylist())
        return token_ids - {IGNORED_LABEL}


@dataclass(frozen=True)
class Collator:
    codec: Codec

    def __call__(self, rows: Sequence[dict[str, Any]]) -> Inputs:
        return self.codec.training_inputs([_from_row(row) for row in rows])


@dataclass(frozen=True)
class SequenceLayout:
    """What the cached file holds. For SFT that is labelled sequences, and trl_data.py has the other methods' layouts.

    A subclass's fields are part of the cache's key.
    """

    method: ClassVar[str] = "sft"
    schema: ClassVar[pa.Schema] = _SCHEMA

    def rows(self, spec: DataSpec, codec: Codec, audit: Audit, keys: IO[bytes] | None) -> Iterator[dict[str, Any]]:
        return map(_to_row, training_sequences(spec, codec, audit, keys))


_SEQUENCES = SequenceLayout()


def prepare_dataset(spec: DataSpec, codec: Codec, layout: SequenceLayout = _SEQUENCES) -> TrainingData:
    """Tokenise each dataset in the mix, unless it is cached, and join them. Every rank must call this."""
    prepared = []
    for part in spec.parts:
        with under_key(part.key):
            prepared.append(_prepare_part(part, codec, layout))
    if len(prepared) == 1:
        return prepared[0]
    counts: Counter[str] = Counter()
    for data in prepared:
        counts.update(data.counts)
    return TrainingData(
        rows=datasets.concatenate_datasets([data.rows for data in prepared]),
        fingerprint="+".join(data.fingerprint for data in prepared),
        counts=dict(counts),
        key_files=[path for data in prepared for path in data.key_files],
        parts=[size_and_weight for data in prepared for size_and_weight in data.parts],
    )


def _prepare_part(part: MixPart, codec: Codec, layout: SequenceLayout) -> TrainingData:
    spec = with_usual_columns(part.spec, codec, layout.method)
    fingerprint = ranks.from_first(data_fingerprint(spec) if ranks.rank() == 0 else "")
    path = cache_folder("training") / f"{_cache_key(spec, codec, fingerprint, layout)}.arrow"
    # The first rank to get here does the work. The others wait on a lock, which unlike a collective can't time out.
    with FileLock(path.with_suffix(".lock")):
        is_cached = all(path.with_suffix(suffix).exists() for suffix in (".arrow", ".json", ".keys"))
        if not is_cached or _lost_its_images(path):
            _write(spec, codec, path, part.key, layout)
    notes = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    for warning in notes["warnings"]:
        log.warning("%s", warning)
    rows = datasets.Dataset.from_file(str(path))
    if spec.shuffle and not spec.limit:
        rows = rows.shuffle(spec.seed, keep_in_memory=True)
    return TrainingData(
        rows=rows,
        fingerprint=fingerprint,
        counts={"train_rows": len(rows), **notes["counts"]},
        key_files=[path.with_suffix(".keys")],
        parts=[(len(rows), part.weight)],
    )


def data_fingerprint(spec: DataSpec) -> str:
    """Return a hash of the data's content, which includes its few-shot examples and its images."""
    digest = hashlib.sha256(content_hash(spec).encode())
    if shots := few_shot_source(spec):
        digest.update(content_hash(shots).encode())
    if spec.image:
        for example in streamed(spec):
            image_hashes = "".join(file_hash(image) for image in example.images if image.is_file())
            digest.update((image_hashes or "-").encode())
    return digest.hexdigest()[:16]


def _cache_key(spec: DataSpec, codec: Codec, fingerprint: str, layout: SequenceLayout) -> str:
    """Return a hash of everything that affects the tokenised rows."""
    tokenizer = codec.tokenizer
    template = codec.chat.template
    date_if_used = template.reads("strftime_now") and template.date
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    # Using a tokenizer changes its truncation and padding state, so that is left out.
    vocabulary = {**backend, "truncation": None, "padding": None} if backend else tokenizer.get_vocab()
    parts = [
        (__version__, fingerprint, str(Path.cwd()), dataclasses.asdict(spec)),
        (type(codec).__name__, codec.context_length, codec.config.to_dict()),
        (vocabulary, tokenizer.special_tokens_map, tokenizer.truncation_side),
        (tokenizer.chat_template, codec.processor.chat_template, date_if_used),
        (getattr(tokenizer, "src_lang", None), getattr(tokenizer, "tgt_lang", None)),
        (repr(layout), layout.schema.names),
    ]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:32]


def _lost_its_images(path: Path) -> bool:
    """Return whether the first row's image is gone. Images have their own cache, which may have been cleared."""
    with pa.memory_map(str(path)) as source:
        image = pa.ipc.open_stream(source).read_next_batch().slice(0, 1).to_pylist()[0].get("image")
    return image is not None and not Path(image).exists()


class _WarningCollector(logging.Handler):
    """Collects the warnings logged while tokenising, so that a run that reuses the cache can repeat them."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


def _write(spec: DataSpec, codec: Codec, path: Path, key: str, layout: SequenceLayout) -> None:
    log.info("Tokenising %s into %s", spec.source, path)
    partial = path.with_suffix(".partial")
    path.with_suffix(".json").unlink(missing_ok=True)  # This file is written last, and marks the cache as complete.
    audit = Audit(codec, spec)
    rows_written = 0
    warnings = _WarningCollector()
    logging.getLogger("genexp").addHandler(warnings)
    try:
        warn_of_unused_keys(spec, codec, key)
        with (
            path.with_suffix(".keys").open("wb") as keys,
            pa.OSFile(str(partial), "wb") as sink,
            pa.ipc.new_stream(sink, layout.schema) as writer,
        ):
            rows = layout.rows(spec, codec, audit, keys)
            while batch := list(itertools.islice(rows, _ROWS_PER_WRITE)):
                writer.write_batch(pa.RecordBatch.from_pylist(batch, layout.schema))
                rows_written += len(batch)
        if not rows_written:
            raise GenexpError(" ".join(["no row is left to train on.", *audit.findings.warnings(spec.source)]))
        partial.replace(path)
    except OSError as error:
        raise files.write_error(path, error) from error
    finally:
        logging.getLogger("genexp").removeHandler(warnings)
        partial.unlink(missing_ok=True)
    findings = audit.findings
    counts = {"train_too_long": findings.rows[CUT] + findings.rows[SKIPPED]}
    if findings.unknown_tokens:
        counts["train_unknown_tokens"] = findings.unknown_tokens
    notes = {"counts": counts, "warnings": warnings.messages + findings.warnings(key)}
    files.write_json(path.with_suffix(".json"), notes)


def _to_row(sequence: Encoded) -> dict[str, Any]:
    row = {name: getattr(sequence, name, None) for name in _SCHEMA.names}
    if sequence.labels is not None and sequence.labels.dtype.kind == "f" and len(sequence.labels):
        row |= {"scores": sequence.labels.tolist(), "labels": None}
    row["image"] = str(sequence.image) if sequence.image else None
    row["more_images"] = [str(image) for image in sequence.more_images]
    row["length"] = len(sequence.ids)
    return row | _arrays(row)


def _from_row(row: dict[str, Any]) -> Encoded:
    values = {name: value for name, value in row.items() if name not in ("length", "scores")} | _arrays(row)
    values["image"] = Path(row["image"]) if row["image"] else None
    values["more_images"] = tuple(Path(image) for image in row["more_images"])
    if row["scores"]:
        values["labels"] = np.asarray(row["scores"])
    return Encoded(**values)


def _arrays(row: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(row[name], dtype=np.int32) for name in _INTEGER_ARRAYS if row[name] is not None}

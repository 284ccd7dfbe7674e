"""Training data: tokenised once into a memory-mapped file that every rank shares."""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
_ARRAYS = ("ids", "labels", "type_ids")
_SCHEMA = pa.schema(
    [(name, pa.list_(pa.int32())) for name in _ARRAYS]
    + [(name, pa.string()) for name in ("image", "image_text", "origin")]
    + [("more_images", pa.list_(pa.string())), ("scores", pa.list_(pa.float32()))]
    + [("image_text_tokens", pa.int32()), ("chat", pa.bool_()), ("length", pa.int32())]
)


@dataclass(frozen=True)
class TrainingData:
    rows: datasets.Dataset
    fingerprint: str
    counts: dict[str, int]
    key_files: list[Path]
    parts: list[tuple[int, float]]
    """The rows and the weight of each set that is mixed. They lie one after another in `rows`."""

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


def prepare_dataset(spec: DataSpec, codec: Codec) -> TrainingData:
    sets = []
    for part in spec.parts:
        with under_key(part.key):
            sets.append(_prepare_one(part, codec))
    if len(sets) == 1:
        return sets[0]
    counts = {name: sum(each.counts.get(name, 0) for each in sets) for one in sets for name in one.counts}
    return TrainingData(
        datasets.concatenate_datasets([each.rows for each in sets]),
        "+".join(each.fingerprint for each in sets),
        counts,
        [path for each in sets for path in each.key_files],
        [part for each in sets for part in each.parts],
    )


def _prepare_one(part: MixPart, codec: Codec) -> TrainingData:
    spec = with_usual_columns(part.spec, codec)
    fingerprint = ranks.from_first(_fingerprint(spec) if ranks.rank() == 0 else "")
    path = cache_folder("training") / f"{_cache_key(spec, codec, fingerprint)}.arrow"
    # The first rank to get here does the work. The others wait on a lock, which unlike a collective can't time out.
    with FileLock(path.with_suffix(".lock")):
        if not all(path.with_suffix(each).exists() for each in (".arrow", ".json", ".keys")) or _lost_its_images(path):
            _write(spec, codec, path, part.key)
    notes = json.loads(path.with_suffix(".json").read_text(encoding="utf-8"))
    for warning in notes["warnings"]:
        log.warning("%s", warning)
    rows = datasets.Dataset.from_file(str(path))
    if spec.shuffle and not spec.limit:
        rows = rows.shuffle(spec.seed, keep_in_memory=True)
    return TrainingData(
        rows,
        fingerprint,
        {"train_rows": len(rows), **notes["counts"]},
        [path.with_suffix(".keys")],
        [(len(rows), part.weight)],
    )


def _fingerprint(spec: DataSpec) -> str:
    digest = hashlib.sha256(content_hash(spec).encode())
    if shots := few_shot_source(spec):
        digest.update(content_hash(shots).encode())
    if spec.image:
        for example in streamed(spec):
            digest.update(("".join(file_hash(each) for each in example.images if each.is_file()) or "-").encode())
    return digest.hexdigest()[:16]


def _cache_key(spec: DataSpec, codec: Codec, fingerprint: str) -> str:
    tokenizer, template = codec.tokenizer, codec.chat.template
    backend = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    vocabulary = {**backend, "truncation": None, "padding": None} if backend else tokenizer.get_vocab()
    parts = [
        (__version__, fingerprint, str(Path.cwd()), dataclasses.asdict(spec)),
        (type(codec).__name__, codec.context_length, codec.config.to_dict()),
        (vocabulary, tokenizer.special_tokens_map, tokenizer.truncation_side),
        (tokenizer.chat_template, codec.processor.chat_template, template.reads("strftime_now") and template.date),
        (getattr(tokenizer, "src_lang", None), getattr(tokenizer, "tgt_lang", None), _SCHEMA.names),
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


def _write(spec: DataSpec, codec: Codec, path: Path, key: str) -> None:
    log.info("Tokenising %s into %s", spec.source, path)
    partial, warnings = path.with_suffix(".partial"), _Warnings()
    path.with_suffix(".json").unlink(missing_ok=True)  # it is written last, and so says that all is whole
    audit, written = Audit(codec, spec), 0
    logging.getLogger("genexp").addHandler(warnings)
    try:
        warn_of_unused_keys(spec, codec, key)
        with (
            path.with_suffix(".keys").open("wb") as keys,
            pa.OSFile(str(partial), "wb") as sink,
            pa.ipc.new_stream(sink, _SCHEMA) as writer,
        ):
            sequences = training_sequences(spec, codec, audit, keys)
            while batch := list(itertools.islice(sequences, _ROWS_PER_WRITE)):
                writer.write_batch(pa.RecordBatch.from_pylist([_to_row(each) for each in batch], _SCHEMA))
                written += len(batch)
        if not written:
            raise GenexpError(" ".join(["no row is left to train on.", *audit.findings.warnings(spec.source)]))
        partial.replace(path)
    except OSError as error:
        raise files.write_error(path, error) from error
    finally:
        logging.getLogger("genexp").removeHandler(warnings)
        partial.unlink(missing_ok=True)
    found = audit.findings
    counts = {"train_too_long": found.rows[CUT] + found.rows[SKIPPED]}
    counts |= {"train_unknown_tokens": found.unknown_tokens} if found.unknown_tokens else {}
    files.write_json(path.with_suffix(".json"), {"counts": counts, "warnings": warnings.messages + found.warnings(key)})


def _to_row(sequence: Encoded) -> dict[str, Any]:
    row = {name: getattr(sequence, name, None) for name in _SCHEMA.names}
    if sequence.labels is not None and sequence.labels.dtype.kind == "f" and len(sequence.labels):
        row |= {"scores": sequence.labels.tolist(), "labels": None}
    images = {"image": sequence.image and str(sequence.image), "more_images": list(map(str, sequence.more_images))}
    return row | _arrays(row) | images | {"length": len(sequence.ids)}


def _from_row(row: dict[str, Any]) -> Encoded:
    values = {name: value for name, value in row.items() if name not in ("length", "scores")} | _arrays(row)
    values |= {"image": row["image"] and Path(row["image"]), "more_images": tuple(map(Path, row["more_images"]))}
    values |= {"labels": np.asarray(row["scores"])} if row["scores"] else {}
    return Encoded(**values)


def _arrays(row: dict[str, Any]) -> dict[str, Any]:
    return {name: np.asarray(row[name], dtype=np.int32) for name in _ARRAYS if row[name] is not None}

"""The data spec. Users write one flat mapping; each step of reading takes only the part that it needs."""

import codecs
import functools
import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from genexp.core.errors import SettingError, unknown
from genexp.core.settings import MayChange, MayChangeInEvaluation, Settings, build, convert

FormatName = Literal["json", "csv", "parquet", "arrow", "excel", "text"]

# The columns that COCO files and image folders usually have.
CAPTION_COLUMNS = {
    "image": ("image", "file_name", "image_path"),
    "target": ("captions", "references", "caption", "text"),
}


@dataclass(frozen=True, kw_only=True)
class FileOptions(Settings):
    """How to read a file where it is ambiguous."""

    format: MayChangeInEvaluation[FormatName | None] = None
    encoding: MayChangeInEvaluation[str | None] = None
    delimiter: MayChangeInEvaluation[str | None] = None
    quoted: MayChangeInEvaluation[bool | None] = None
    columns: tuple[str, ...] | None = None
    sheet: MayChangeInEvaluation[str | None] = None
    sample_by: MayChangeInEvaluation[Literal["line", "paragraph", "document"]] = "line"

    def check(self) -> None:
        super().check()
        if self.delimiter is not None and len(self.delimiter.replace("\\t", "\t")) != 1:
            raise SettingError("delimiter", f"must be one character, not {self.delimiter!r}")
        if self.columns is not None and len(set(self.columns)) < max(1, len(self.columns)):
            raise SettingError("columns", "must give each column a name of its own")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise SettingError("encoding", f"unknown encoding {self.encoding!r}") from None


@dataclass(frozen=True, kw_only=True)
class Source(FileOptions):
    """Where rows come from, and which of them are taken."""

    path: MayChange[str | None] = None
    rows: Any = field(default=None, repr=False)
    target_path: MayChange[str | tuple[str, ...] | None] = None
    prediction_path: MayChange[str | None] = None
    name: str | None = None
    revision: str | None = None
    data_files: str | tuple[str, ...] | dict[str, Any] | None = None
    streaming: bool = False
    split: str | None = None
    where: str | None = None
    limit: int | None = None
    shuffle: bool = False
    seed: int = 0

    def check(self) -> None:
        super().check()
        self.require_at_least(1, "limit")
        if self.path is not None and self.rows is not None:
            raise SettingError("rows", "give either path or rows, not both")
        for name in ("revision", "data_files"):
            if getattr(self, name) and self.rows is not None:
                raise SettingError(name, "is for a hub dataset, not for `rows`")
        if self.streaming and self.shuffle:
            raise SettingError(
                "shuffle", "would read the whole stream. Leave it out: training shuffles its rows anyway"
            )
        if self.target_path and self.path is None:
            raise SettingError("target_path", "needs `path`, the file of sources")

    @property
    def source(self) -> str:
        return self.path or "rows"

    @property
    def target_paths(self) -> tuple[str, ...]:
        return (self.target_path,) if isinstance(self.target_path, str) else self.target_path or ()


@dataclass(frozen=True, kw_only=True)
class Fields(Settings):
    """Which columns, or templates over them, make an example."""

    text: str | None = None
    text_pair: str | None = None
    prompt: str | None = None
    target: str | None = None
    messages: str | None = None
    tools: str | None = None
    image: str | None = None
    choices: str | tuple[str, ...] | None = None
    label: str | None = None
    prediction: str | None = None

    image_root: MayChange[str | None] = None
    list_cells: bool | None = None
    unanswerable: bool = False
    on_empty: MayChangeInEvaluation[Literal["error", "skip"]] = "error"

    def check(self) -> None:
        super().check()
        if self.messages and self.prompt:
            raise SettingError("messages", "give either messages or prompt, not both")


@dataclass(frozen=True, kw_only=True)
class FewShot(Settings):
    """Worked examples before every prompt. A row that is one of them is left out of the data."""

    n: int
    path: MayChange[str | None] = None
    name: str | None = None
    split: str | None = None
    shuffle: bool = False
    seed: int = 0
    target: str | None = None
    delimiter: str = "\n\n"

    def check(self) -> None:
        self.require_at_least(0, "n")


@dataclass(frozen=True, kw_only=True)
class Prompting(Settings):
    """How an example is put to the model."""

    separator: str = " "
    prefix: str = ""
    fewshot: int | FewShot | None = None
    instruction: str | None = None
    chat: bool = False
    system: str | None = None

    template_args: dict[str, Any] | str | None = None
    source_language: str | None = None
    target_language: str | None = None
    too_long: Literal["truncate", "skip", "error"] = "truncate"
    max_length: int | None = None
    packing: bool = True

    def check(self) -> None:
        super().check()
        self.require_at_least(2, "max_length")
        self.require_at_least(0, "fewshot")


@dataclass(frozen=True, kw_only=True)
class DataSpec(Prompting, Fields, Source):
    """The same spec serves training and evaluators. docs/data.md describes every key."""

    mix: tuple[dict[str, Any], ...] = ()

    @functools.cached_property
    def parts(self) -> list["MixPart"]:
        """The sets that are mixed, or else this one. Keys beside `mix` hold for each set that doesn't set them."""
        if not self.mix:
            return [MixPart(self, 1, "data")]
        shared = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "mix"}
        parts = []
        for position, given in enumerate(self.mix):
            key, own = f"mix[{position}]", dict(given)
            for name in own.keys() - shared.keys() - {"weight", "mix"}:
                raise SettingError(f"{key}.{name}", unknown("key", name, [*shared, "weight"]))
            weight = convert(own.pop("weight", 1), float, f"{key}.weight")
            if not 0 < weight < math.inf:
                raise SettingError(f"{key}.weight", f"must be above 0, not {weight}")
            if "mix" in own or (own.get("path") is None and own.get("rows") is None):
                raise SettingError(key, "needs a `path` or `rows`, and can't be a mix itself")
            parts.append(MixPart(build(DataSpec, shared | own, key), weight, f"data.{key}"))
        return parts

    def check(self) -> None:
        if self.mix:
            if self.path is not None or self.rows is not None:
                raise SettingError("mix", "give either `mix`, or `path` or `rows`")
            self.parts  # noqa: B018  (building them checks them)
            return
        super().check()
        for name in ("system", "tools", "template_args"):
            if getattr(self, name) and not (self.chat or self.messages):
                raise SettingError(name, "needs chat: true or messages")
        if self.target_path:  # parallel files have just these two columns
            object.__setattr__(self, "prompt", self.prompt or "text")
            object.__setattr__(self, "target", self.target or "target")


class MixPart(NamedTuple):
    spec: DataSpec
    weight: float
    key: str


def label_columns(spec: Fields) -> dict[str, tuple[str, ...]]:
    """The columns that classification data usually has."""
    return {"label": ("label", "labels")} | ({} if spec.prompt else {"text": ("text",)})

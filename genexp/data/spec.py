"""The data spec: the keys under `data`, for training and for evaluators.

Users write one flat mapping. Its keys are declared in small classes, one per concern, and `DataSpec` inherits them all.
A step of reading asks only for the class that it needs. The order of the fields is part of the training cache's key.
"""

import codecs
import functools
import math
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from genexp.core.errors import SettingError, unknown
from genexp.core.settings import MayChange, MayChangeInEvaluation, Settings, build, convert

FormatName = Literal["json", "csv", "parquet", "arrow", "excel", "text"]

NOT_IN_A_PAIR = ("text", "target", "choices", "label")
# The columns that COCO files and image folders usually have.
CAPTION_COLUMNS = {
    "image": ("image", "file_name", "image_path"),
    "target": ("captions", "references", "caption", "text"),
}


@dataclass(frozen=True, kw_only=True)
class FileOptions(Settings):
    """How to read a file where it is ambiguous."""

    format: MayChangeInEvaluation[FormatName | None] = None
    """The file format, where the extension doesn't tell."""
    encoding: MayChangeInEvaluation[str | None] = None
    """The text encoding. Unset, it is detected."""
    delimiter: MayChangeInEvaluation[str | None] = None
    """The character between a table's cells. Unset, it is detected."""
    quoted: MayChangeInEvaluation[bool | None] = None
    """Whether a table's cells may be quoted. If false, a quote is an ordinary character."""
    columns: tuple[str, ...] | None = None
    """The column names of a table that has no header."""
    sheet: MayChangeInEvaluation[str | None] = None
    """The sheet of a workbook. Unset, it is the one that has the wanted columns."""
    sample_by: MayChangeInEvaluation[Literal["line", "paragraph", "document"]] = "line"
    """How much of a text file makes one row."""

    def check(self) -> None:
        super().check()
        if self.delimiter is not None and len(self.delimiter.replace("\\t", "\t")) != 1:
            raise SettingError("delimiter", f"must be one character, not {self.delimiter!r}")
        if self.columns is not None and (not self.columns or len(set(self.columns)) < len(self.columns)):
            raise SettingError("columns", "must give each column a name of its own")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise SettingError("encoding", f"unknown encoding {self.encoding!r}") from None


@dataclass(frozen=True, kw_only=True)
class Location(FileOptions):
    """Where the rows are stored."""

    path: MayChange[str | None] = None
    """A file, folder, glob, hub dataset id or `generated:` name."""
    rows: Any = field(default=None, repr=False)
    """The rows themselves, in place of `path`."""
    target_path: MayChange[str | tuple[str, ...] | None] = None
    """Text files of references, line by line with the sources in `path`."""
    prediction_path: MayChange[str | None] = None
    """A second file, of saved predictions for these rows."""
    name: str | None = None
    """The config of a hub dataset."""
    revision: str | None = None
    """The branch, tag or commit of a hub dataset."""
    data_files: str | tuple[str, ...] | dict[str, Any] | None = None
    """Which files of a hub dataset or a folder to load, as in `datasets`."""
    streaming: bool = False
    """Whether to stream a hub dataset in place of downloading it."""

    def check(self) -> None:
        super().check()
        if self.path is not None and self.rows is not None:
            raise SettingError("rows", "give either path or rows, not both")
        for name in ("revision", "data_files"):
            if getattr(self, name) and self.rows is not None:
                raise SettingError(name, "is for a hub dataset, not for `rows`")

        if self.target_path and self.path is None:
            raise SettingError("target_path", "needs `path`, the file of sources")

    @property
    def source(self) -> str:
        """What error messages call the data."""
        return self.path or "rows"

    @property
    def target_paths(self) -> tuple[str, ...]:
        return (self.target_path,) if isinstance(self.target_path, str) else self.target_path or ()


@dataclass(frozen=True, kw_only=True)
class RowSelection(Settings):
    """Which of the stored rows are taken, and in what order."""

    split: str | None = None
    """A split's name, a slice of it, or several joined by a plus."""
    where: str | None = None
    """A Jinja condition that a row must meet."""
    limit: int | None = None
    """The most rows to take."""
    shuffle: bool = False
    """Whether to shuffle the rows before `limit` applies."""
    seed: int = 0
    """The seed of that shuffle, and of generated data. It is independent of the run's seed."""

    def check(self) -> None:
        super().check()
        self.require_at_least(1, "limit")


@dataclass(frozen=True, kw_only=True)
class Source(RowSelection, Location):
    """All that it takes to read rows: where they are stored, and which of them are taken."""

    def check(self) -> None:
        super().check()
        if self.streaming and self.shuffle:
            raise SettingError(
                "shuffle", "would read the whole stream. Leave it out: training shuffles its rows anyway"
            )


@dataclass(frozen=True, kw_only=True)
class Fields(Settings):
    """Which columns, or templates over them, make an example."""

    text: str | None = None
    """A text to model or to classify."""
    text_pair: str | None = None
    """The second text of a pair to classify."""
    prompt: str | None = None
    """What the model is asked."""
    target: str | None = None
    """The answer, or a list of accepted answers."""
    messages: str | None = None
    """A conversation, in place of `prompt`."""
    chosen: str | None = None
    """The better answer of a preference pair, or the whole conversation that ends with it."""
    rejected: str | None = None
    """The worse one."""
    tools: str | None = None
    """The tools that the model may call."""
    image: str | None = None
    """An image or its path, or a list of them."""
    choices: str | tuple[str, ...] | None = None
    """A question's options: one field that gives a list, or a field per option."""
    label: str | None = None
    """The class, the number to predict, or the right choice."""
    prediction: str | None = None
    """A saved prediction, which is scored with no model."""

    def check(self) -> None:
        super().check()
        if self.messages and self.prompt:
            raise SettingError("messages", "give either messages or prompt, not both")
        if self.chosen and not self.rejected:
            raise SettingError("chosen", "needs `rejected`, the other answer of the pair")
        if self.rejected and not self.chosen:
            raise SettingError("rejected", "needs `chosen`, the other answer of the pair")
        for name in NOT_IN_A_PAIR:
            if self.chosen and getattr(self, name):
                raise SettingError(
                    name,
                    "has no place in a pair, which is `prompt` or `messages`, `chosen` and `rejected`. Set it to null",
                )


@dataclass(frozen=True, kw_only=True)
class CellOptions(Settings):
    """How to read the cells that the fields name, and what to do about empty ones."""

    image_root: MayChange[str | None] = None
    """Where relative image paths start. Unset, they start beside the data file."""
    list_cells: bool | None = None
    """Whether a table's cell such as ['a', 'b'] is a list or text."""
    unanswerable: bool = False
    """Whether a row may have no reference, so that only an empty answer is right."""
    on_empty: MayChangeInEvaluation[Literal["error", "skip"]] = "error"
    """What to do with a row that has an empty field."""


@dataclass(frozen=True, kw_only=True)
class FewShot(Settings):
    """Worked examples before every prompt. A row that is one of them is left out of the data."""

    n: int
    """How many worked examples there are."""
    path: MayChange[str | None] = None
    """Where they come from. Unset, they come from the data itself."""
    name: str | None = None
    """The config of the hub dataset at `path`."""
    split: str | None = None
    """The split that they come from."""
    shuffle: bool = False
    """Whether to draw them at random, in place of taking the first rows."""
    seed: int = 0
    """The seed of that draw."""
    target: str | None = None
    """The field of their answers, if it is not the data's `target`."""
    delimiter: str = "\n\n"
    """The text after each worked example."""

    def check(self) -> None:
        self.require_at_least(0, "n")


@dataclass(frozen=True, kw_only=True)
class Prompting(Settings):
    """The text that is put around a row's own prompt."""

    separator: str = " "
    """The text between a prompt and its target or choice."""
    prefix: str = ""
    """Fixed text before every prompt."""
    fewshot: int | FewShot | None = None
    """The worked examples after the prefix, or just their number."""
    instruction: str | None = None
    """Fixed text after the prefix and the worked examples."""

    def check(self) -> None:
        super().check()
        self.require_at_least(0, "fewshot")


@dataclass(frozen=True, kw_only=True)
class ChatOptions(Settings):
    """How the model's chat template is applied."""

    chat: bool = False
    """Whether to send the prompt as a user's turn. `messages` implies this."""
    system: str | None = None
    """A system prompt, or a single `{{ expression }}` that takes it from the row."""
    template_args: dict[str, Any] | str | None = None
    """Arguments for the chat template, or the field that holds them."""


@dataclass(frozen=True, kw_only=True)
class Languages(Settings):
    """The language codes that a multilingual encoder-decoder needs."""

    source_language: str | None = None
    """The language of the prompts."""
    target_language: str | None = None
    """The language of the targets."""


@dataclass(frozen=True, kw_only=True)
class LengthOptions(Settings):
    """How examples are fitted into the model's context."""

    too_long: Literal["truncate", "skip", "error"] = "truncate"
    """What to do with an example that doesn't fit."""
    max_length: int | None = None
    """The most tokens in a sequence. Unset, the model's context decides."""
    packing: bool = True
    """Whether training joins plain texts into full-length sequences."""

    def check(self) -> None:
        super().check()
        self.require_at_least(2, "max_length")


@dataclass(frozen=True, kw_only=True)
class DataSpec(LengthOptions, Languages, ChatOptions, Prompting, CellOptions, Fields, Source):
    """All the data keys, with the checks that span several concerns. docs/data.md describes every key."""

    mix: tuple[dict[str, Any], ...] = ()
    """Several datasets to train on, each with its own keys and a `weight`."""

    @functools.cached_property
    def parts(self) -> list["MixPart"]:
        """The datasets of `mix`, or else just this one. A key beside `mix` is the default for every dataset."""
        if not self.mix:
            return [MixPart(self, 1, "data")]
        shared = {setting.name: getattr(self, setting.name) for setting in fields(self) if setting.name != "mix"}
        parts = []
        for position, entry in enumerate(self.mix):
            key = f"mix[{position}]"
            overrides = dict(entry)
            for name in overrides.keys() - shared.keys() - {"weight", "mix"}:
                raise SettingError(f"{key}.{name}", unknown("key", name, [*shared, "weight"]))
            weight = convert(overrides.pop("weight", 1), float, f"{key}.weight")
            if not 0 < weight < math.inf:
                raise SettingError(f"{key}.weight", f"must be above 0, not {weight}")
            if "mix" in overrides or (overrides.get("path") is None and overrides.get("rows") is None):
                raise SettingError(key, "needs a `path` or `rows`, and can't be a mix itself")
            parts.append(MixPart(build(DataSpec, shared | overrides, key), weight, f"data.{key}"))
        return parts

    def check(self) -> None:
        if self.mix:
            if self.path is not None or self.rows is not None:
                raise SettingError("mix", "give either `mix`, or `path` or `rows`")
            self.parts  # noqa: B018  (building them checks them)
            return
        super().check()
        for name in ("system", "tools", "template_args"):
            if getattr(self, name) and not (self.chat or self.messages or self.chosen):
                raise SettingError(name, "needs chat: true or messages")
        if self.target_path:  # parallel files have just these two columns
            object.__setattr__(self, "prompt", self.prompt or "text")
            object.__setattr__(self, "target", self.target or "target")


class MixPart(NamedTuple):
    """One dataset of a mix. `key` is its place in the config, for error messages."""

    spec: DataSpec
    weight: float
    key: str


def label_columns(spec: Fields) -> dict[str, tuple[str, ...]]:
    """Return the columns that classification data usually has, by the field that they fill."""
    columns: dict[str, tuple[str, ...]] = {"label": ("label", "labels")}
    if not spec.prompt:
        columns["text"] = ("text",)
    return columns

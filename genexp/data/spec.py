"""The data spec: where rows come from and how their columns become examples."""

import codecs
from dataclasses import dataclass, field
from typing import Any, Literal

from genexp.errors import SettingError
from genexp.settings import Settings

Format = Literal["json", "csv", "parquet", "excel", "text"]

# The columns that COCO files and image folders usually have.
CAPTION_COLUMNS = {
    "image": ("image", "file_name", "image_path"),
    "target": ("captions", "references", "caption", "text"),
}


@dataclass(frozen=True, kw_only=True)
class FewShot(Settings):
    """Worked examples before every prompt. With no `path` or `split` they are held out of the data itself."""

    n: int
    path: str | None = None
    name: str | None = None
    split: str | None = None
    shuffle: bool = False
    seed: int = 0
    target: str | None = None
    delimiter: str = "\n\n"

    def check(self) -> None:
        self.require_at_least(0, "n")


@dataclass(frozen=True, kw_only=True)
class DataSpec(Settings):
    """The same spec serves training and evaluators. docs/data.md describes every key."""

    path: str | None = None
    rows: Any = field(default=None, repr=False)
    name: str | None = None
    split: str | None = None
    limit: int | None = None
    shuffle: bool = False
    seed: int = 0

    format: Format | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    sheet: str | None = None
    sample_by: Literal["line", "paragraph", "document"] = "line"
    image_root: str | None = None
    prediction_path: str | None = None

    text: str | None = None
    text_pair: str | None = None
    prompt: str | None = None
    target: str | None = None
    messages: str | None = None
    image: str | None = None
    choices: str | tuple[str, ...] | None = None
    label: str | None = None
    prediction: str | None = None

    separator: str = " "
    prefix: str = ""
    fewshot: int | FewShot | None = None
    chat: bool = False
    system: str | None = None
    instruction: str | None = None

    on_empty: Literal["error", "skip"] = "error"
    too_long: Literal["truncate", "error"] = "truncate"
    max_length: int | None = None
    packing: bool = True

    def check(self) -> None:
        self.require_at_least(1, "limit")
        self.require_at_least(2, "max_length")
        self.require_at_least(0, "fewshot")
        if self.path is not None and self.rows is not None:
            raise SettingError("rows", "give either path or rows, not both")
        if self.delimiter is not None and len(self.delimiter.replace("\\t", "\t")) != 1:
            raise SettingError("delimiter", f"must be one character, not {self.delimiter!r}")
        if self.messages and (self.prompt or self.target):
            raise SettingError("messages", "give either messages, or prompt and target")
        if self.system and not (self.chat or self.messages):
            raise SettingError("system", "needs chat: true or messages")
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise SettingError("encoding", f"unknown encoding {self.encoding!r}") from None

    @property
    def source(self) -> str:
        return self.path or "rows"


def label_columns(spec: DataSpec) -> dict[str, tuple[str, ...]]:
    """The columns that classification data usually has."""
    return {"label": ("label", "labels")} | ({} if spec.prompt else {"text": ("text",)})

"""Everything about a model but its weights, so that data can be checked before those load."""

from __future__ import annotations

import dataclasses
import datetime
import functools
import json
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from transformers import AutoConfig, AutoImageProcessor, AutoProcessor, AutoTokenizer

from genexp.codecs.codec import Codec, Processor, first_set
from genexp.codecs.kinds import kind_of, make_codec
from genexp.core import files, secrets
from genexp.core.errors import SettingError, describe, under_key, unknown
from genexp.core.requests import Kind
from genexp.core.settings import build
from genexp.core.user_code import with_whole_path
from genexp.data.labels import as_number, label_names
from genexp.models import tiny, vocabulary
from genexp.models.checkpoint import INFO_NAME, open_checkpoint
from genexp.models.decoding import Decoding
from genexp.models.options import ModelSettings

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

log = logging.getLogger(__name__)

ADAPTER_INFO_NAME = "genexp_model.json"


class DataLabels(NamedTuple):
    """The labels found in a classifier's training data."""

    names: list[str]
    several: bool
    numbered: bool = False
    """Whether the data holds the names' positions, so that a head with as many classes fits under any names."""
    scores: bool = False
    """Whether they are numbers with fractions."""


@dataclass(frozen=True)
class ImageAndText:
    """The processor of a model that ships only an image processor and a tokenizer."""

    image_processor: Any
    tokenizer: PreTrainedTokenizerBase
    chat_template: None = None

    def save_pretrained(self, folder: Path) -> None:
        self.image_processor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


@dataclass(frozen=True, kw_only=True)
class Blueprint:
    settings: ModelSettings
    """With `name` as the base model's, also when the run starts from an adapter or a checkpoint."""
    kind: Kind
    config: PreTrainedConfig
    processor: Processor
    new_head: bool = False
    adapter: Path | None = None
    checkpoint: Path | None = None
    resumed: Path | None = None
    """A checkpoint of this very run, whose weights will be loaded. An adapter must have the parts that it had there."""
    decoding: Decoding | None = None
    """How the run generates. None outside a training run."""
    taught_tokens: tuple[int, ...] = ()
    """The special tokens that carry loss in the training data."""

    @functools.cached_property
    def codec(self) -> Codec:
        date = self.settings.chat_date
        codec = make_codec(self.kind, self.config, self.processor, datetime.date.fromisoformat(date) if date else None)
        codec.vocabulary_size = codec.vocabulary_size and max(codec.vocabulary_size, self.embedding_rows)
        return codec

    @property
    def new_token_ids(self) -> list[int]:
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        return sorted(tokenizer.convert_tokens_to_ids(list(self.settings.added_tokens)))

    @property
    def embedding_rows(self) -> int:
        """The fewest that will do."""
        return max([self.settings.embedding_rows or 0, *(each + 1 for each in self.new_token_ids)])

    def record(self) -> dict[str, Any]:
        """What a checkpoint or an exported adapter keeps of this."""
        return {"model": self.saved_settings(), "decoding": self.decoding}

    def saved_settings(self) -> dict[str, Any]:
        """What rebuilds this model's structure later, from any working folder."""
        settings = replace(self.settings, kind=self.kind)
        if settings._target_:
            settings = replace(settings, _target_=with_whole_path(settings._target_))
        if Path(settings.name).exists():
            settings = replace(settings, name=str(Path(settings.name).resolve()))
        if self.kind == "classifier":
            codec: Any = self.codec
            classes = None if codec.regression else codec.classes
            settings = replace(settings, labels=classes, multi_label=codec.multi_label, regression=codec.regression)
        return dict(secrets.redact(dataclasses.asdict(settings)))


def open_model(settings: ModelSettings, labels: DataLabels | None = None) -> Blueprint:
    """`name` is a hub id, or a folder with a model, a LoRA adapter or a genexp checkpoint."""
    folder = Path(settings.name).expanduser()
    adapter = checkpoint = None
    config_from = processor_from = str(folder) if folder.is_dir() else settings.name
    if (folder / INFO_NAME).exists():
        with under_key("model.name"):
            found = open_checkpoint(folder)
        settings, checkpoint = _inherit(settings, found.info["model"]), folder
        adapter = folder if (folder / "adapter_config.json").exists() else None
    elif (folder / "adapter_config.json").exists():
        base = {"name": json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]}
        info = folder / ADAPTER_INFO_NAME
        settings, adapter = _inherit(settings, files.read_versioned(info)["model"] if info.exists() else base), folder
        settings = replace(settings, embedding_rows=settings.embedding_rows or vocabulary.rows_in_adapter(folder))
        config_from = settings.name
        processor_from = processor_from if (folder / "tokenizer_config.json").exists() else settings.name
    else:
        settings = replace(settings, name=config_from)
    try:
        config = _load_config(config_from, settings)
        kind = settings.kind or (
            "classifier" if labels or settings.regression else kind_of(config, config.architectures or [])
        )
        processor = _load_processor(processor_from, settings, kind)
        plain = (
            _load_processor(processor_from, replace(settings, processor={}), kind) if _adds_tokens(settings) else None
        )
    except ImportError as error:
        raise missing_package(settings.name, error) from None
    except (OSError, ValueError, KeyError) as error:
        advice = (
            " If you trust its code, set model.trust_remote_code=true." if "trust_remote_code" in str(error) else ""
        )
        raise SettingError(
            "model.name", f"can't open {settings.name}.{advice} {describe(error).splitlines()[0]}"
        ) from None
    tokenizer = getattr(processor, "tokenizer", processor)
    added = vocabulary.add_tokens(tokenizer, settings.added_tokens, getattr(plain, "tokenizer", plain))
    settings = replace(settings, added_tokens=added, chat_template=_template_text(settings.chat_template))
    if settings.chat_template:
        (tokenizer if isinstance(processor, ImageAndText) else processor).chat_template = settings.chat_template
    if kind == "classifier" or config.model_type == "vision-encoder-decoder":
        _fill_in_token_ids(config, tokenizer, kind)
    new_head = kind == "classifier" and _set_labels(config, settings, labels)
    return Blueprint(
        settings=settings,
        kind=kind,
        config=config,
        processor=processor,
        new_head=new_head,
        adapter=adapter,
        checkpoint=checkpoint,
    )


def missing_package(name: str, error: ImportError) -> SettingError:
    """transformers explains over many lines which package it lacks."""
    text = " ".join(str(error).split())
    packages = re.findall(r"requires the (\w+) library", text) or [error.name] * bool(error.name)
    advice = (
        f"Install it with `pip install {' '.join(map(str, dict.fromkeys(packages))).lower()}`." if packages else text
    )
    return SettingError("model.name", f"{name} needs a package that is missing. {advice}")


def _adds_tokens(settings: ModelSettings) -> bool:
    return any(name.endswith(("_token", "_tokens")) for name in settings.processor)


def _template_text(given: str | None) -> str | None:
    if not given or "{" in given:
        return given
    try:
        return Path(given).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SettingError("model.chat_template", f"is neither a template nor a file with one: {error}") from None


def _inherit(settings: ModelSettings, saved: dict[str, Any]) -> ModelSettings:
    """The saved model's structure, with this run's choices about how to load and train it."""
    own = ("dtype", "export_dtype", "fast_training", "attention", "trust_remote_code", "freeze", "wrap")
    inherited = build(ModelSettings, saved | {name: getattr(settings, name) for name in own}, "model")
    return replace(
        inherited,
        config=inherited.config | settings.config,
        processor=inherited.processor | settings.processor,
        chat_template=settings.chat_template or inherited.chat_template,
        chat_date=settings.chat_date or inherited.chat_date,
        added_tokens=inherited.added_tokens + settings.added_tokens,
    )


def _hub_options(settings: ModelSettings) -> dict[str, Any]:
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


def _load_config(name: str, settings: ModelSettings) -> PreTrainedConfig:
    config = tiny.tiny_config() if name == tiny.NAME else AutoConfig.from_pretrained(name, **_hub_options(settings))
    _override(config, settings.config, "model.config")
    return config


def _override(config: PreTrainedConfig, values: dict[str, Any], key: str) -> None:
    for name, value in values.items():
        if not hasattr(config, name):
            raise SettingError(f"{key}.{name}", unknown("key", name, config.to_dict()))
        if isinstance(value, dict) and hasattr(getattr(config, name), "to_dict"):
            _override(getattr(config, name), value, f"{key}.{name}")
        else:
            setattr(config, name, value)


def _load_processor(name: str, settings: ModelSettings, kind: Kind) -> Processor:
    if name == tiny.NAME:
        return tiny.tiny_tokenizer(**settings.processor)
    options = _hub_options(settings) | settings.processor
    if kind != "vision":
        return AutoTokenizer.from_pretrained(name, **options)
    processor = AutoProcessor.from_pretrained(name, **options)
    if hasattr(processor, "image_processor"):
        return processor
    return ImageAndText(
        AutoImageProcessor.from_pretrained(name, **options),
        AutoTokenizer.from_pretrained(name, **_hub_options(settings)),
    )


def _fill_in_token_ids(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, kind: Kind) -> None:
    """These models find padding, and a decoder its first token, by ids that many configs leave unset."""
    end = first_set(tokenizer.eos_token_id, tokenizer.sep_token_id)
    config.pad_token_id = first_set(tokenizer.pad_token_id, end)
    if kind == "vision" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = first_set(tokenizer.bos_token_id, tokenizer.cls_token_id, end)


def _set_labels(config: PreTrainedConfig, settings: ModelSettings, found: DataLabels | None) -> bool:
    """Name the classes. True if the model's own head, if it has one, is for other classes."""
    has_head = kind_of(config, config.architectures or []) == "classifier"
    own = [str(config.id2label[position]) for position in range(config.num_labels)] if has_head else []
    names = own
    usual = len(own) == 1 and not (found and any(as_number(name) is None for name in found.names))
    if first_set(settings.regression, False if settings.labels else None, bool(found and found.scores) or usual):
        config.id2label, config.label2id, config.problem_type = {0: "score"}, {"score": 0}, "regression"
        return len(own) != 1
    if settings.labels:
        names = [str(each) for each in settings.labels]
    elif found and not _has_classes(own, found):
        names = found.names
    if len(names) < 2:
        raise SettingError("model.labels", f"a classifier needs two or more labels, and there are only {names}")
    several = first_set(
        settings.multi_label, found and found.several, config.problem_type == "multi_label_classification"
    )
    config.id2label, config.label2id = dict(enumerate(names)), {name: number for number, name in enumerate(names)}
    config.problem_type = "multi_label_classification" if several else "single_label_classification"
    if own and len(own) != len(names):
        log.warning(
            "The model's head has %d classes and the run has %d, so the head starts afresh.", len(own), len(names)
        )
    return len(own) != len(names)


def _has_classes(own: list[str], found: DataLabels) -> bool:
    if found.numbered:
        return len(found.names) <= len(own)
    known = label_names(own)
    # A label can be a position only if no class has a number for its name.
    positions = [] if any(as_number(name) is not None for name in own) else list(map(str, range(len(own))))
    return all(name in known or name in positions for name in found.names)

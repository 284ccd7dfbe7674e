"""Opening a model without its weights: its config, tokenizer, kind and labels, together called its blueprint.

With a blueprint, the data can be checked before the slow loading of weights starts.
"""

from __future__ import annotations

import dataclasses
import datetime
import functools
import logging
import os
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

ADAPTER_INFO_NAME = files.ADAPTER_INFO


class DataLabels(NamedTuple):
    """The labels found in a classifier's training data."""

    names: list[str]
    several: bool
    """Whether a row has a list of labels, which makes the task multi-label."""
    numbered: bool = False
    """Whether rows hold class indices. A head with enough classes then fits, whatever it calls them."""
    scores: bool = False
    """Whether the labels are fractional numbers, which makes the task a regression."""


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
    """Everything that is needed to build a model, except its weights."""

    settings: ModelSettings
    """`settings.name` names the base model, even when the run starts from an adapter or a checkpoint."""
    kind: Kind
    config: PreTrainedConfig
    processor: Processor
    new_head: bool = False
    """Whether a classifier needs a new head, because the model has none of the right size."""
    adapter: Path | None = None
    """The folder of the saved adapter that `model.name` named, if it named one."""
    checkpoint: Path | None = None
    """The genexp checkpoint that `model.name` named, if it named one."""
    resumed: Path | None = None
    """The checkpoint that this run resumes from. An adapter is rebuilt from the adapter config saved there."""
    decoding: Decoding | None = None
    """How the run generates. None outside a training run."""
    generation_config: dict[str, Any] | None = None
    """A generation config to use in place of the one in the model's files."""
    dequantised: bool = False
    """Whether a quantised base is turned back into plain layers once it is loaded, so that an adapter can be merged."""
    taught_tokens: tuple[int, ...] = ()
    """The special tokens that carry loss in the training data."""

    @functools.cached_property
    def codec(self) -> Codec:
        date = datetime.date.fromisoformat(self.settings.chat_date) if self.settings.chat_date else None
        codec = make_codec(self.kind, self.config, self.processor, date)
        if codec.vocabulary_size:  # None if the config states no size, and then tokens aren't checked against it
            codec.vocabulary_size = max(codec.vocabulary_size, self.embedding_rows)
        return codec

    @property
    def new_token_ids(self) -> list[int]:
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        return sorted(tokenizer.convert_tokens_to_ids(list(self.settings.added_tokens)))

    @property
    def embedding_rows(self) -> int:
        """The fewest embedding rows that cover `model.embedding_rows` and the added tokens. 0 if there are neither."""
        return max([self.settings.embedding_rows or 0, *(token_id + 1 for token_id in self.new_token_ids)])

    def record(self, folder: Path) -> dict[str, Any]:
        """Return the part of the blueprint that the checkpoint or the exported adapter in `folder` stores."""
        record: dict[str, Any] = {"model": self.saved_settings(), "decoding": self.decoding}
        base = Path(self.settings.name)
        if base.is_dir():  # This finds the base again after both folders were moved together.
            record["relative_base"] = os.path.relpath(base.resolve(), folder.resolve())
        return record

    def saved_settings(self) -> dict[str, Any]:
        """Return settings that rebuild this model's structure from any working folder: paths in them are absolute."""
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


class _Source(NamedTuple):
    """Where the parts of a model come from, once `model.name` has been resolved."""

    settings: ModelSettings
    config_from: str
    processor_from: str
    adapter: Path | None = None
    checkpoint: Path | None = None


def open_model(settings: ModelSettings, labels: DataLabels | None = None) -> Blueprint:
    """Return the blueprint of `settings.name`: a hub id, or a folder with a model, an adapter or a checkpoint."""
    source = _resolve(settings)
    settings = source.settings
    try:
        config = _load_config(source.config_from, settings)
        kind = _choose_kind(settings, config, labels)
        processor = _load_processor(source.processor_from, settings, kind)
        original_tokenizer = None
        if _processor_options_name_tokens(settings):  # comparing two tokenizers shows which of those are new
            original = _load_processor(source.processor_from, replace(settings, processor={}), kind)
            original_tokenizer = getattr(original, "tokenizer", original)
    except ImportError as error:
        raise missing_package(settings.name, error) from None
    except (OSError, ValueError, KeyError) as error:
        problem = describe(error).splitlines()[0]
        if "trust_remote_code" in str(error):
            problem = f"If you trust its code, set model.trust_remote_code=true. {problem}"
        elif not Path(source.config_from).is_dir() and source.config_from != tiny.NAME:
            problem = f"No folder has that name, so it was taken for a model on the hub. {problem}"
        raise SettingError("model.name", f"can't open {settings.name}. {problem}") from None

    tokenizer = getattr(processor, "tokenizer", processor)
    added_tokens = vocabulary.add_tokens(tokenizer, settings.added_tokens, original_tokenizer)
    settings = replace(settings, added_tokens=added_tokens, chat_template=_template_text(settings.chat_template))
    if settings.chat_template:
        template_owner = tokenizer if isinstance(processor, ImageAndText) else processor
        template_owner.chat_template = settings.chat_template
    if kind == "classifier" or config.model_type == "vision-encoder-decoder":
        _fill_in_token_ids(config, tokenizer, kind)
    new_head = False
    if kind == "classifier":
        new_head = _set_labels(config, settings, labels)
    return Blueprint(
        settings=settings,
        kind=kind,
        config=config,
        processor=processor,
        new_head=new_head,
        adapter=source.adapter,
        checkpoint=source.checkpoint,
    )


def _resolve(settings: ModelSettings) -> _Source:
    folder = Path(settings.name).expanduser()
    location = str(folder) if folder.is_dir() else settings.name
    adapter = folder if (folder / "adapter_config.json").exists() else None
    if (folder / INFO_NAME).exists():
        with under_key("model.name"):
            checkpoint = open_checkpoint(folder)
        if settings.adapter and adapter is None:
            log.warning(
                "model.lora has no effect: %s is a checkpoint of a whole model, which goes on as it was. To put an "
                "adapter on it, name its run's folder, or export it and name the export.",
                folder,
            )
        settings = _inherit(settings, _saved_settings(checkpoint.info, folder, folder.resolve().parent.parent))
        return _Source(settings, config_from=location, processor_from=location, adapter=adapter, checkpoint=folder)
    if adapter is None:
        return _Source(replace(settings, name=location), config_from=location, processor_from=location)

    peft_config = files.read_json(adapter / "adapter_config.json")
    saved_settings = {
        "name": peft_config["base_model_name_or_path"],
        # The adapter is a local folder, so a revision can only be that of its base.
        "revision": settings.revision or peft_config.get("revision"),
    }
    if (adapter / ADAPTER_INFO_NAME).exists():  # genexp exported this adapter, and recorded all of the model's settings
        record = files.read_versioned(adapter / ADAPTER_INFO_NAME)
        saved_settings = _saved_settings(record, adapter, adapter.resolve().parent)
    settings = _inherit(settings, saved_settings)
    settings = replace(settings, embedding_rows=settings.embedding_rows or vocabulary.rows_in_adapter(adapter))
    processor_from = location if (adapter / "tokenizer_config.json").exists() else settings.name
    return _Source(settings, config_from=settings.name, processor_from=processor_from, adapter=adapter)


def _saved_settings(record: dict[str, Any], folder: Path, run_folder: Path) -> dict[str, Any]:
    """Return the settings in the `Blueprint.record` of `folder`, with the base model's name updated if it has moved."""
    saved: dict[str, Any] = record["model"]
    base = Path(saved["name"])
    if base.name == files.MERGED_PARENT and (run_folder / base.name).is_dir():
        base = run_folder / base.name  # Also a copy of a run uses its own.
    elif "relative_base" in record and not base.is_dir():
        base = (folder.resolve() / record["relative_base"]).resolve()
    else:
        return saved
    return saved | {"name": str(base)} if base.is_dir() else saved


def _choose_kind(settings: ModelSettings, config: PreTrainedConfig, labels: DataLabels | None) -> Kind:
    if settings.kind:
        return settings.kind
    if labels or settings.regression:
        return "classifier"
    return kind_of(config, config.architectures or [])


def missing_package(name: str, error: ImportError) -> SettingError:
    """Return a one-line error that names the package to install, in place of transformers' long explanation."""
    advice = " ".join(str(error).split())
    packages = re.findall(r"requires the (\w+) library", advice)
    if not packages and error.name:
        packages = [error.name]
    if packages:
        advice = f"Install it with `pip install {' '.join(dict.fromkeys(packages)).lower()}`."
    return SettingError("model.name", f"{name} needs a package that is missing. {advice}")


def _processor_options_name_tokens(settings: ModelSettings) -> bool:
    return any(name.endswith(("_token", "_tokens")) for name in settings.processor)


def _template_text(template_or_path: str | None) -> str | None:
    if not template_or_path or "{" in template_or_path:
        return template_or_path
    try:
        return Path(template_or_path).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise SettingError("model.chat_template", f"is neither a template nor a file with one: {error}") from None


def _inherit(settings: ModelSettings, saved: dict[str, Any]) -> ModelSettings:
    """Return the saved model's settings, with this run's choices about how to load and train it."""
    chosen_by_this_run = ("dtype", "export_dtype", "fast_training", "attention", "trust_remote_code", "freeze", "wrap")
    inherited = build(ModelSettings, saved | {name: getattr(settings, name) for name in chosen_by_this_run}, "model")
    lora = inherited.lora
    if inherited.adapter and settings.adapter and settings.adapter.merge:  # This only says what to export.
        lora = replace(inherited.adapter, merge=True)
    return replace(
        inherited,
        lora=lora,
        config=inherited.config | settings.config,
        processor=inherited.processor | settings.processor,
        chat_template=settings.chat_template or inherited.chat_template,
        chat_date=settings.chat_date or inherited.chat_date,
        quantize=settings.quantize or inherited.quantize,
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
    """Set the ids of the padding token and of a decoder's first token, which many configs leave unset.

    This is for a classifier, or for a vision-encoder-decoder, whose kind is "vision".
    """
    end_id = first_set(tokenizer.eos_token_id, tokenizer.sep_token_id)
    config.pad_token_id = first_set(tokenizer.pad_token_id, end_id)
    if kind == "vision" and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = first_set(tokenizer.bos_token_id, tokenizer.cls_token_id, end_id)


def _set_labels(config: PreTrainedConfig, settings: ModelSettings, data_labels: DataLabels | None) -> bool:
    """Write the run's classes into `config`. Return whether the model lacks a head with that many outputs."""
    has_head = kind_of(config, config.architectures or []) == "classifier"
    head_classes = [str(config.id2label[index]) for index in range(config.num_labels)] if has_head else []
    if _is_regression(settings, data_labels, head_classes):
        config.id2label = {0: "score"}
        config.label2id = {"score": 0}
        config.problem_type = "regression"
        return len(head_classes) != 1

    if settings.labels:
        names = [str(label) for label in settings.labels]
    elif data_labels and not _head_covers(head_classes, data_labels):
        names = data_labels.names
    else:
        names = head_classes
    if len(names) < 2:
        raise SettingError("model.labels", f"a classifier needs two or more labels, and there are only {names}")
    is_multi_label = first_set(
        settings.multi_label,
        data_labels.several if data_labels else None,
        config.problem_type == "multi_label_classification",
    )
    config.id2label = dict(enumerate(names))
    config.label2id = {name: index for index, name in enumerate(names)}
    config.problem_type = "multi_label_classification" if is_multi_label else "single_label_classification"
    needs_new_head = len(head_classes) != len(names)
    if head_classes and needs_new_head:
        log.warning(
            "The model's head has %d classes and the run has %d, so the head starts afresh.",
            len(head_classes),
            len(names),
        )
    return needs_new_head


def _is_regression(settings: ModelSettings, data_labels: DataLabels | None, head_classes: list[str]) -> bool:
    """The settings decide if they can, then the data, and then the model's head."""
    if settings.regression is not None:
        return settings.regression
    if settings.labels:
        return False
    if data_labels and data_labels.scores:
        return True
    if data_labels and any(as_number(name) is None for name in data_labels.names):
        return False
    return len(head_classes) == 1


def _head_covers(head_classes: list[str], data_labels: DataLabels) -> bool:
    """Return whether every label in the data is one of the head's classes, by name or by index."""
    if data_labels.numbered:
        return len(data_labels.names) <= len(head_classes)
    accepted = set(label_names(head_classes))
    # A label can be an index only if no class has a number for its name.
    if all(as_number(name) is None for name in head_classes):
        accepted.update(str(index) for index in range(len(head_classes)))
    return accepted.issuperset(data_labels.names)

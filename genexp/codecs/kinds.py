"""Telling what kind of model this is, and which codec feeds it."""

from __future__ import annotations

import copy
import datetime
from typing import TYPE_CHECKING

from genexp.codecs.causal import CausalCodec
from genexp.codecs.codec import Codec, Processor
from genexp.codecs.encoders import ClassifierCodec, Seq2SeqCodec
from genexp.codecs.vision import BlipCodec, GitCodec, ImageEncoderCodec, PlaceholderCodec
from genexp.core.errors import GenexpError
from genexp.core.requests import Kind
from genexp.core.wrappers import base_of, unwrap

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_TEXT_CODECS: dict[str, type[Codec]] = {"causal": CausalCodec, "seq2seq": Seq2SeqCodec, "classifier": ClassifierCodec}
_VISION_CODECS: dict[str, type[Codec]] = {
    "blip": BlipCodec,
    "git": GitCodec,
    "vision-encoder-decoder": ImageEncoderCodec,
}


def kind_of(config: PreTrainedConfig, class_names: list[str]) -> Kind:
    """`class_names` are the model's class and its bases, or the `architectures` in its config."""
    if any(name.endswith("ForSequenceClassification") for name in class_names):
        return "classifier"
    if config.model_type in _VISION_CODECS or getattr(config, "vision_config", None) is not None:
        return "vision"
    return "seq2seq" if getattr(config, "is_encoder_decoder", False) else "causal"


def make_codec(kind: Kind, config: PreTrainedConfig, processor: Processor, date: datetime.date | None = None) -> Codec:
    processor = copy.deepcopy(processor)  # calling a tokenizer changes its truncation and padding state
    if kind != "vision":
        return _TEXT_CODECS[kind](config, getattr(processor, "tokenizer", processor), date)
    if not hasattr(processor, "image_processor"):
        raise GenexpError("a vision-language model needs its processor, not only its tokenizer")
    if config.model_type not in _VISION_CODECS and not hasattr(processor, "image_token"):
        raise GenexpError(f"{config.model_type} models are not supported: their processor has no image placeholder")
    return _VISION_CODECS.get(config.model_type, PlaceholderCodec)(config, processor, date)


def codec_for(model: PreTrainedModel, processor: Processor) -> Codec:
    """Return the codec for a loaded model, which may be wrapped for distributed training or have an adapter."""
    inner = base_of(unwrap(model))
    kind = kind_of(inner.config, [cls.__name__ for cls in type(inner).__mro__])
    return make_codec(kind, inner.config, processor)

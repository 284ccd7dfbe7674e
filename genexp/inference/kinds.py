"""Telling what kind of model this is, and which codec feeds it."""

import copy
from typing import Any

from genexp.errors import GenexpError
from genexp.inference.causal_codec import CausalCodec
from genexp.inference.codec import ClassifierCodec, Codec, Seq2SeqCodec
from genexp.inference.types import Kind
from genexp.inference.vision_codecs import BlipCodec, GitCodec, ImageEncoderCodec, PlaceholderCodec

_TEXT_CODECS: dict[str, type[Codec]] = {"causal": CausalCodec, "seq2seq": Seq2SeqCodec, "classifier": ClassifierCodec}
_VISION_CODECS: dict[str, type[Codec]] = {
    "blip": BlipCodec,
    "git": GitCodec,
    "vision-encoder-decoder": ImageEncoderCodec,
}


def kind_of(config: Any, class_names: list[str]) -> Kind:
    if any(name.endswith("ForSequenceClassification") for name in class_names):
        return "classifier"
    if config.model_type in _VISION_CODECS or getattr(config, "vision_config", None) is not None:
        return "vision"
    return "seq2seq" if getattr(config, "is_encoder_decoder", False) else "causal"


def make_codec(kind: Kind, config: Any, processor: Any) -> Codec:
    processor = copy.deepcopy(processor)  # calling a tokenizer changes its truncation and padding state
    if kind != "vision":
        return _TEXT_CODECS[kind](config, getattr(processor, "tokenizer", processor))
    if not hasattr(processor, "image_processor"):
        raise GenexpError("a vision-language model needs its processor, not only its tokenizer")
    if config.model_type not in _VISION_CODECS and not hasattr(processor, "image_token"):
        raise GenexpError(f"{config.model_type} models are not supported: their processor has no image placeholder")
    return _VISION_CODECS.get(config.model_type, PlaceholderCodec)(config, processor)


def codec_for(model: Any, processor: Any) -> Codec:
    model = unwrap(model)
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return make_codec(kind_of(inner.config, [cls.__name__ for cls in type(inner).__mro__]), inner.config, processor)


def unwrap(model: Any) -> Any:
    """The model inside DDP and torch.compile. A PEFT wrapper stays."""
    from torch.nn import DataParallel
    from torch.nn.parallel import DistributedDataParallel

    if isinstance(model, DistributedDataParallel | DataParallel):
        return unwrap(model.module)
    return unwrap(model._orig_mod) if hasattr(model, "_orig_mod") else model

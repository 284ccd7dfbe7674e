"""Inputs for vision-language models. Images are decoded here, one batch at a time."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from genexp.codecs.causal import CausalCodec
from genexp.codecs.codec import Codec, Inputs, Processor, pad
from genexp.core.errors import GenexpError
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.data.conversations import IMAGE_TAG
from genexp.data.example import Example
from genexp.data.images import load_image


class PlaceholderCodec(CausalCodec):
    """Models whose processor expands an image placeholder in the prompt, such as SmolVLM and LLaVA."""

    kind = "vision"
    scoring_inputs = Codec.scoring_inputs

    @property
    def image_token(self) -> str:
        return str(self.processor.image_token)

    def prompt_text(self, example: Example) -> str:
        text = super().prompt_text(example)
        if example.image is None or example.messages or self.image_token in text:
            return text
        if IMAGE_TAG in text:
            return text.replace(IMAGE_TAG, self.image_token)
        return self.image_token * len(example.images) + text

    def encoded(
        self, example: Example, ids: Sequence[int], labels: Sequence[int] | None = None, **more: Any
    ) -> Encoded:
        encoded = super().encoded(example, ids, labels, **more)
        if example.image is None:
            if any(IMAGE_TAG in each["content"] for each in example.messages or ()):
                raise GenexpError(f"{example.origin}: has an {IMAGE_TAG} tag and no image. Set `image` to its column.")
            return encoded
        text = self.prompt_text(example)
        if (places := text.count(self.image_token)) != len(example.images):
            cause = " The chat template drops images." if example.messages and not places else ""
            raise GenexpError(
                f"{example.origin}: the prompt holds {self.image_token} {places} times, "
                f"for {len(example.images)} images.{cause}"
            )
        text = text[: text.rindex(self.image_token) + len(self.image_token)]
        head = self.prompt_ids(example, text)
        if list(ids[: len(head)]) != head and example.spec.too_long != "skip":
            raise GenexpError(f"{example.origin}: the text is too long, and cutting it would drop the image")
        return replace(encoded, image_text=text, image_text_tokens=len(head))

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return self._inputs(batch, left=True)[0]

    def training_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        inputs, lengths = self._inputs(batch, left=False)
        tails = [np.asarray(each.labels)[each.image_text_tokens :] for each in batch]
        labels = [
            [IGNORED_LABEL] * (length - len(tail)) + list(tail) for length, tail in zip(lengths, tails, strict=True)
        ]
        return inputs | {"labels": pad(labels, IGNORED_LABEL)}

    def _inputs(self, batch: Sequence[Encoded], left: bool) -> tuple[Inputs, list[int]]:
        """The processor expands each prompt up to its last image; the tokens after that are already known."""
        seeing = [each for each in batch if each.image is not None]
        inputs: Inputs = {}
        heads: dict[str, Any] = {}
        if seeing:
            inputs = dict(
                self.processor(
                    text=[each.image_text for each in seeing],
                    images=[[load_image(path, each.origin) for path in each.images] for each in seeing],
                    add_special_tokens=not seeing[0].chat,
                    padding=True,
                    return_tensors="pt",
                )
            )
            present = inputs.pop("attention_mask").bool()
            for name in [name for name in inputs if name == "input_ids" or name.endswith("type_ids")]:
                heads[name] = iter([row[mask].tolist() for row, mask in zip(inputs.pop(name), present, strict=True)])
        columns: dict[str, list[list[int]]] = {name: [] for name in ("input_ids", *heads)}
        for each in batch:
            tail = each.ids[each.image_text_tokens :].tolist()
            for name, rows in columns.items():
                head = next(heads[name]) if each.image is not None else []
                rows.append(head + (tail if name == "input_ids" else [0] * len(tail)))
            if self.positions and len(columns["input_ids"][-1]) > self.positions:
                raise GenexpError(
                    f"{each.origin}: with its image, the text is over the model's {self.positions} tokens"
                )
        ids = columns.pop("input_ids")
        inputs |= {name: pad(rows, 0, left=left) for name, rows in columns.items()}
        return inputs | self.padded_inputs(ids, left=left), list(map(len, ids))


class GitCodec(CausalCodec):
    """The text follows the image's features, and holds no placeholder."""

    kind = "vision"
    scoring_inputs = Codec.scoring_inputs

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return super().prompt_inputs(batch) | _pixels(self.processor, batch)

    def training_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return super().training_inputs(batch) | _pixels(self.processor, batch)

    def max_length(self, example: Example) -> int:
        return super().max_length(example) - 1  # these models read the last token of a scored text too


class BlipCodec(GitCodec):
    """BLIP's `generate` drops the prompt's last token, starts with its own BOS, and sets EOS itself."""

    def prompt_ids(self, example: Example, text: str) -> list[int]:
        return [self.config.text_config.bos_token_id, *self.tokenize(text)]

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return super().prompt_inputs([replace(each, ids=np.append(each.ids, self.pad_id)) for each in batch])

    def new_tokens(self, output: torch.Tensor, inputs: Inputs) -> torch.Tensor:
        return output[:, inputs["input_ids"].shape[1] - 1 :]

    def generate_options(self, end_ids: Iterable[int]) -> dict[str, Any]:
        return {}


class ImageEncoderCodec(Codec):
    """An image encoder with a text decoder. The image is the whole prompt."""

    kind = "vision"
    continues_prompt = False

    def prompt(self, example: Example, room: int = 0) -> Encoded:
        if self.prompt_text(example):
            raise GenexpError(
                "a vision-encoder-decoder model takes no prompt: unset `prompt`, `instruction` and `chat`"
            )
        return self.encoded(example, [])

    def pair(self, example: Example, target: str, *, training: bool = False) -> Encoded:
        labels, cut = self.target_ids(example, target, training)
        return self.encoded(example, self.prompt(example).ids.tolist(), labels, cut=cut)

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return _pixels(self.processor, batch)


def _images(batch: Sequence[Encoded]) -> list[Any]:
    images = []
    for each in batch:
        if each.image is None or each.more_images:
            raise GenexpError(f"{each.origin}: this model needs an image in every row, and only one")
        images.append(load_image(each.image, each.origin))
    return images


def _pixels(processor: Processor, batch: Sequence[Encoded]) -> Inputs:
    return {"pixel_values": processor.image_processor(_images(batch), return_tensors="pt")["pixel_values"]}

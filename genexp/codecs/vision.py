"""Inputs for vision-language models. Images are decoded here, one batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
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
    scoring_inputs = Codec.scoring_inputs  # CausalCodec's version would leave out the images.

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
        """Also record the prompt's text up to its last image, which the processor will expand for each batch."""
        encoded = super().encoded(example, ids, labels, **more)
        if example.image is None:
            if any(IMAGE_TAG in message["content"] for message in example.messages or ()):
                raise GenexpError(f"{example.origin}: has an {IMAGE_TAG} tag and no image. Set `image` to its column.")
            return encoded
        text = self.prompt_text(example)
        placeholders = text.count(self.image_token)
        if placeholders != len(example.images):
            cause = " The chat template drops images." if example.messages and not placeholders else ""
            raise GenexpError(
                f"{example.origin}: the prompt holds {self.image_token} {placeholders} times, "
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
        labels = []
        for sequence, length in zip(batch, lengths, strict=True):
            after_images = list(np.asarray(sequence.labels)[sequence.image_text_tokens :])
            labels.append([IGNORED_LABEL] * (length - len(after_images)) + after_images)
        return inputs | {"labels": pad(labels, IGNORED_LABEL)}

    def _inputs(self, batch: Sequence[Encoded], left: bool) -> tuple[Inputs, list[int]]:
        """Return the padded inputs, and each sequence's length with its images expanded.

        A sequence's head runs through its last image, and comes from the processor. Its tail is already tokenised.
        """
        inputs, heads = self._process_heads([sequence for sequence in batch if sequence.image is not None])
        columns: dict[str, list[list[int]]] = {name: [] for name in ("input_ids", *heads)}
        for sequence in batch:
            tail = sequence.ids[sequence.image_text_tokens :].tolist()
            for name, rows in columns.items():
                head = next(heads[name]) if sequence.image is not None else []
                rows.append(head + (tail if name == "input_ids" else [0] * len(tail)))
            if self.positions and len(columns["input_ids"][-1]) > self.positions:
                raise GenexpError(
                    f"{sequence.origin}: with its image, the text is over the model's {self.positions} tokens"
                )
        ids = columns.pop("input_ids")
        inputs |= {name: pad(rows, 0, left=left) for name, rows in columns.items()}
        return inputs | self.padded_inputs(ids, left=left), [len(row) for row in ids]

    def _process_heads(self, batch: Sequence[Encoded]) -> tuple[Inputs, dict[str, Iterator[list[int]]]]:
        """Return the image inputs, and the unpadded rows of each input that has a value per token, by its name."""
        if not batch:
            return {}, {}
        inputs = dict(
            self.processor(
                text=[sequence.image_text for sequence in batch],
                images=[[load_image(path, sequence.origin) for path in sequence.images] for sequence in batch],
                add_special_tokens=not batch[0].chat,
                padding=True,
                return_tensors="pt",
            )
        )
        masks = inputs.pop("attention_mask").bool()
        heads = {}
        for name in list(inputs):
            if name == "input_ids" or name.endswith("type_ids"):
                heads[name] = iter([row[mask].tolist() for row, mask in zip(inputs.pop(name), masks, strict=True)])
        return inputs, heads


class GitCodec(CausalCodec):
    """Models such as GIT, whose text follows the image's features and holds no placeholder."""

    kind = "vision"
    scoring_inputs = Codec.scoring_inputs  # CausalCodec's version would leave out the images.

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return super().prompt_inputs(batch) | _pixels(self.processor, batch)

    def training_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return super().training_inputs(batch) | _pixels(self.processor, batch)

    def max_length(self, example: Example) -> int:
        # CausalCodec allows a scored text one token more, which it never feeds to the model. Here that token is fed.
        return super().max_length(example) - 1


class BlipCodec(GitCodec):
    """BLIP's `generate` drops the prompt's last token, starts with its own BOS, and sets EOS itself."""

    def prompt_ids(self, example: Example, text: str) -> list[int]:
        return [self.config.text_config.bos_token_id, *self.tokenize(text)]

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        return super().prompt_inputs(
            [replace(sequence, ids=np.append(sequence.ids, self.pad_id)) for sequence in batch]
        )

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
    for sequence in batch:
        if sequence.image is None or sequence.more_images:
            raise GenexpError(f"{sequence.origin}: this model needs an image in every row, and only one")
        images.append(load_image(sequence.image, sequence.origin))
    return images


def _pixels(processor: Processor, batch: Sequence[Encoded]) -> Inputs:
    return {"pixel_values": processor.image_processor(_images(batch), return_tensors="pt")["pixel_values"]}

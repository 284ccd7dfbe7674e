"""Inputs for models that read their text with an encoder: encoder-decoders and classifiers."""

from __future__ import annotations

import datetime
import functools
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from genexp.codecs.codec import Codec, Inputs, Processor, pad
from genexp.core.errors import GenexpError, SettingError, unknown
from genexp.core.requests import Encoded
from genexp.data.example import Example
from genexp.data.labels import UNLABELLED, as_number, class_names, label_names, number_in

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

log = logging.getLogger(__name__)


class Seq2SeqCodec(Codec):
    kind = "seq2seq"
    continues_prompt = False

    def prompt(self, example: Example, room: int = 0) -> Encoded:
        start = self._set_languages(example)
        tokens, cut = self.encoder_input(example, self.prompt_text(example))
        return self.encoded(example, tokens["input_ids"], cut=cut, start=start)

    def pair(self, example: Example, target: str, *, training: bool = False) -> Encoded:
        source = self.prompt(example)
        labels, cut = self.target_ids(example, target, training)
        return self.encoded(example, source.ids.tolist(), labels, cut=source.cut or cut)

    def choice(self, example: Example, text: str) -> Encoded:
        """As in lm-eval, the EOS is not scored. mBART needs its last label, which is where its decoder starts."""
        pair = self.pair(example, text)
        labels = np.asarray(pair.labels)
        return replace(pair, labels=labels[:-1]) if len(labels) > 1 and labels[-1] == self.eos_id else pair

    def _set_languages(self, example: Example) -> dict[str, int] | None:
        """Tell a multilingual tokenizer the row's languages. Return the `generate` option that selects the target's."""
        codes = {"source_language": example.spec.source_language, "target_language": example.spec.target_language}
        if not self._default_languages:
            for key, code in codes.items():
                if code:
                    raise SettingError(f"data.{key}", "this model's tokenizer has no language codes")
            return None
        default_source, default_target = self._default_languages
        self._set_language("source_language", "src_lang", example.spec.source_language or default_source)
        self._set_language("target_language", "tgt_lang", example.spec.target_language or default_target)
        language_id = self._languages[self.tokenizer.tgt_lang]
        # NLLB's targets begin with their language's token. mBART's end with it, and its decoder starts from it.
        begins_target = self.tokenizer(text_target="a")["input_ids"][0] == language_id
        return {"forced_bos_token_id" if begins_target else "decoder_start_token_id": language_id}

    def _set_language(self, key: str, attribute: str, code: str | None) -> None:
        if not code:
            raise SettingError(f"data.{key}", "a multilingual model needs this, as one of its tokenizer's codes")
        if code not in self._languages:
            raise SettingError(f"data.{key}", unknown("language", code, self._languages))
        if getattr(self.tokenizer, attribute) != code:
            setattr(self.tokenizer, attribute, code)

    @functools.cached_property
    def _default_languages(self) -> tuple[str | None, ...]:
        """The (source, target) that the tokenizer came with, or () if it has no language codes.

        If it came without a target, the model's config may name one. This is cached before any row changes them.
        """
        if not hasattr(self.tokenizer, "tgt_lang"):
            return ()
        starts = [getattr(self.config, name, None) for name in ("forced_bos_token_id", "decoder_start_token_id")]
        built_in = next((code for code, token in self._languages.items() if token in starts), None)
        return self.tokenizer.src_lang, self.tokenizer.tgt_lang or built_in

    @functools.cached_property
    def _languages(self) -> dict[str, int]:
        """The token id of each language code."""
        codes = getattr(self.tokenizer, "lang_code_to_id", None) or self.tokenizer.get_added_vocab()
        return {code: token for code, token in codes.items() if code[0].isalpha()}


class ClassifierCodec(Codec):
    """Inputs and labels for a sequence classifier. A class's position is the index of its logit."""

    kind = "classifier"
    continues_prompt = False

    def __init__(self, config: PreTrainedConfig, processor: Processor, date: datetime.date | None = None) -> None:
        super().__init__(config, processor, date)
        self.regression = config.num_labels == 1
        self.classes = [str(config.id2label[position]) for position in range(config.num_labels)]
        self._positions = {"".join(label_names(name)): position for position, name in enumerate(self.classes)}
        self._numeric_classes = [number for number in map(as_number, self.classes) if number is not None]
        self._matched: dict[tuple[str, ...], list[int]] = {(): []}
        self.multi_label = config.problem_type == "multi_label_classification"

    def prompt(self, example: Example, room: int = 0) -> Encoded:
        tokens, cut = self.encoder_input(example, self.prompt_text(example), example.text_pair)
        type_ids = np.asarray(tokens["token_type_ids"], dtype=np.int32) if "token_type_ids" in tokens else None
        return self.encoded(example, tokens["input_ids"], type_ids=type_ids, cut=cut)

    def labelled(self, example: Example) -> Encoded:
        """Return the input with its label for training: a number for regression, or else the classes' positions."""
        if self.regression:
            labels = np.asarray([number_in(example.label, "label", example.origin)])
        else:
            labels = np.asarray(self.class_positions(example))
        return replace(self.prompt(example), labels=labels)

    def is_unlabelled(self, example: Example) -> bool:
        return not self.regression and label_names(example.label) == [UNLABELLED] and UNLABELLED not in self._positions

    def class_positions(self, example: Example) -> list[int]:
        """Return the positions of the row's classes. A label that the model has no class for is refused."""
        positions = []
        for name in self._label_names(example):
            position = self._position(name, example)
            if position is None:
                raise self._unknown_label(name, example)
            positions.append(position)
        return positions

    def true_classes(self, example: Example) -> list[str]:
        """Return the names of the row's classes, for scoring.

        A number between two of the model's own is a class that its training data lacked, and keeps its name.
        """
        names = []
        for name in self._label_names(example):
            position = self._position(name, example)
            number = as_number(name)
            if position is not None:
                names.append(self.classes[position])
            elif (
                self._numeric_classes
                and number is not None
                and min(self._numeric_classes) < number < max(self._numeric_classes)
            ):
                names.append(name)
            else:
                raise self._unknown_label(name, example)
        return names

    def _label_names(self, example: Example) -> list[str]:
        if isinstance(example.label, list) and not self.multi_label:
            raise GenexpError(f"{example.origin}: a list of labels needs a multi-label model (`model.multi_label`)")
        return label_names(example.label)

    def _position(self, name: str, example: Example) -> int | None:
        """Return the position of a label's class, or None if the model has no such class.

        If the dataset names its classes, the label is an index into those names. Otherwise it is a class's name, or it
        is a position, provided that no class has a number for its name.
        """
        if dataset_positions := self._by_name(class_names(example.label)):
            return dataset_positions[int(name)] if name.isdecimal() and int(name) < len(dataset_positions) else None
        if name in self._positions:
            return self._positions[name]
        if not self._numeric_classes and name.isdecimal() and int(name) < len(self.classes):
            return int(name)
        return None

    def _unknown_label(self, name: str, example: Example) -> GenexpError:
        return GenexpError(
            f"{example.origin}: {unknown('label', name, self.classes)} "
            "If it is a class that the training data lacks, list all the classes in `model.labels`."
        )

    def _by_name(self, names: tuple[str, ...]) -> list[int]:
        """Return the model's position for each of a dataset's classes, or nothing if their numbers are to be read."""
        if names not in self._matched:
            self._matched[names] = self._match(names)
        return self._matched[names]

    def _match(self, names: tuple[str, ...]) -> list[int]:
        """Match the dataset's classes to the model's by name, or else in order. `_by_name` describes the result."""
        position_of = {name.casefold(): position for position, name in enumerate(self.classes)} | self._positions
        positions = [position_of.get(name, position_of.get(name.casefold())) for name in names]
        if None not in positions:
            return [position for position in positions if position is not None]
        if all(name in (str(position), f"LABEL_{position}") for position, name in enumerate(self.classes)):
            return []  # The model's classes have no names to go by.
        if len(self._numeric_classes) == len(self.classes) != len(names):
            return []  # It was trained on some of the dataset's numbers.
        if any(matched not in (None, position) for position, matched in enumerate(positions)):
            raise GenexpError(
                f"the data's classes {list(names)} match only some of the model's {self.classes}, in another "
                "order. Set `model.labels` to the data's names, in the model's order."
            )
        log.warning("The data's classes %s are taken for the model's %s, in order.", list(names), self.classes)
        return list(range(min(len(names), len(self.classes))))

    def prompt_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        inputs = super().prompt_inputs(batch)
        if batch[0].type_ids is not None:
            inputs["token_type_ids"] = pad([sequence.type_ids for sequence in batch], 0)
        return inputs

    def training_inputs(self, batch: Sequence[Encoded]) -> Inputs:
        if self.regression:
            scores = torch.tensor([np.asarray(sequence.labels)[0] for sequence in batch], dtype=torch.float32)
            return self.prompt_inputs(batch) | {"labels": scores}
        targets = torch.zeros(len(batch), len(self.classes))
        for row, sequence in enumerate(batch):
            targets[row, np.asarray(sequence.labels).tolist()] = 1
        return self.prompt_inputs(batch) | {"labels": targets if self.multi_label else targets.argmax(dim=1)}

"""Image captions against human references, with the COCO toolkit's metrics."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from genexp.core.errors import SettingError
from genexp.core.requests import Generation
from genexp.data.example import Example
from genexp.data.spec import CAPTION_COLUMNS
from genexp.evaluation.base import GenerationEvaluator
from genexp.evaluation.capabilities import OneExamplePerImage, ScoresAgainstCorpus, UsualColumns
from genexp.evaluation.metric import Metric, Totals
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.reductions import Sum
from genexp.metrics import captions, ptb

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec


@dataclass(frozen=True, kw_only=True)
class Captioning(UsualColumns, OneExamplePerImage, ScoresAgainstCorpus, GenerationEvaluator):
    tokenize: Literal["ptb", "whitespace"] = "ptb"

    needs = ("image", "target|messages")
    model_kinds = ("vision",)
    reduce = dict.fromkeys(("cider", "bleu_counts", "rouge_l", "truncated"), Sum())
    metrics = {
        "cider": Metric(mean_of="cider", scale=(0, 10)),
        **{f"bleu{order}": Metric() for order in captions.ORDERS},
        "rouge_l": Metric(mean_of="rouge_l"),
        "truncated": Metric(None, mean_of="truncated"),
    }

    @property
    def presentation(self) -> Presentation:
        return Presentation(graded=True)

    def check(self) -> None:
        if self.generate.num_return_sequences > 1:
            raise SettingError("generate.num_return_sequences", "captioning scores one caption per image")

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        if with_model:
            return CAPTION_COLUMNS
        return {"target": CAPTION_COLUMNS["target"][:2], "prediction": ("prediction", "caption", "candidate")}

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        # CIDEr weighs n-grams by all the references, so every rank counts the whole corpus, once.
        cider = captions.Cider(self._reference_tokens(example) for example in examples)
        return [replace(example, context=cider) for example in examples]

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        candidate = self._tokens(prediction.text)
        references = self._reference_tokens(example)
        cider = example.context
        return {
            "cider": cider(candidate, references),
            "bleu_counts": captions.bleu_counts(candidate, references),
            "rouge_l": captions.rouge_l(candidate, references),
            "truncated": prediction.truncated,
        }

    def compute(self, totals: Totals) -> Mapping[str, float]:
        return {f"bleu{order}": score for order, score in enumerate(captions.bleu_scores(totals["bleu_counts"]), 1)}

    def _reference_tokens(self, example: Example) -> list[list[str]]:
        return [self._tokens(reference) for reference in example.references]

    def _tokens(self, caption: str) -> list[str]:
        return ptb.tokenize(caption) if self.tokenize == "ptb" else caption.split()

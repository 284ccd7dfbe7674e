"""Overlap with reference texts, for translation and summaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from genexp.core.errors import SettingError
from genexp.core.requests import Generation
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator, Metric, Totals
from genexp.evaluation.reductions import Sum
from genexp.metrics import overlap


@dataclass(frozen=True, kw_only=True)
class TextOverlap(GenerationEvaluator):
    tokenize: Literal["13a", "intl", "zh", "char", "none"] = "13a"
    stem: bool = False

    needs = (*GenerationEvaluator.needs, "target|messages")
    reduce = dict.fromkeys(("bleu_counts", "chrf_counts", *overlap.ROUGE_TYPES, "truncated"), Sum())
    metrics = {
        "bleu": Metric(),
        "chrf": Metric(),
        **{name: Metric(mean_of=name) for name in overlap.ROUGE_TYPES},
        "truncated": Metric(None, mean_of="truncated"),
    }

    def check(self) -> None:
        if self.generate.num_return_sequences > 1:
            raise SettingError("generate.num_return_sequences", "text_overlap scores one text per row")

    def left_out(self, examples: Sequence[Example], codec: object) -> Mapping[int, str]:
        reason = "end in a tool call with no text, and are left out. `type: tool_calls` scores those"
        return {each.index: reason for each in examples if each.tool_calls and not each.references[0].strip()}

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        text, references = prediction.text.strip(), example.references
        counts = {f"{name}_counts": overlap.counts(metric, text, references) for name, metric in self._corpus.items()}
        return {**counts, **overlap.rouge(text, references, self.stem), "truncated": prediction.truncated}

    def compute(self, totals: Totals) -> Mapping[str, float]:
        return {name: overlap.corpus_score(metric, totals[f"{name}_counts"]) for name, metric in self._corpus.items()}

    @property
    def _corpus(self) -> dict[str, Any]:
        return {"bleu": overlap.sacrebleu_metric("bleu", self.tokenize), "chrf": overlap.sacrebleu_metric("chrf")}

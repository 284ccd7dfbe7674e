"""BLEU, chrF and ROUGE against reference texts, for translation and summaries."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from genexp.core.errors import SettingError
from genexp.core.requests import Generation
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator
from genexp.evaluation.capabilities import LeavesOutRows, ScoresAgainstCorpus
from genexp.evaluation.metric import Metric, Totals
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.reductions import Sum
from genexp.metrics import overlap, scripts

log = logging.getLogger(__name__)


class _Corpus(NamedTuple):
    tokenizer: str


@dataclass(frozen=True, kw_only=True)
class TextOverlap(LeavesOutRows, ScoresAgainstCorpus, GenerationEvaluator):
    tokenize: Literal["13a", "intl", "zh", "char", "none"] | None = None
    """sacreBLEU's tokenizer. By default the references' script decides."""
    stem: bool = False

    needs = (*GenerationEvaluator.needs, "target|messages")
    reduce = dict.fromkeys(("bleu_counts", "chrf_counts", *overlap.ROUGE_TYPES, "truncated"), Sum())
    metrics = {
        "bleu": Metric(scale=(0, 100)),
        "chrf": Metric(scale=(0, 100)),
        **{name: Metric(mean_of=name) for name in overlap.ROUGE_TYPES},
        "truncated": Metric(None, mean_of="truncated"),
    }

    @property
    def presentation(self) -> Presentation:
        return Presentation(graded=True)

    def check(self) -> None:
        if self.generate.num_return_sequences > 1:
            raise SettingError("generate.num_return_sequences", "text_overlap scores one text per row")

    def left_out(self, examples: Sequence[Example], codec: object) -> Mapping[int, str]:
        reason = "end in a tool call with no text, and are left out. `type: tool_calls` scores those"
        return {
            example.index: reason for example in examples if example.tool_calls and not example.references[0].strip()
        }

    def prepare(self, examples: Sequence[Example], codec: object) -> Sequence[Example]:
        references = [reference for example in examples for reference in example.references]
        tokenizer = self.tokenize or overlap.tokenizer_for(references)
        if tokenizer in ("13a", "intl"):  # `none` is for text that is split already
            _warn_of_unsplit_rows(examples, tokenizer)
        elif not self.tokenize:
            log.warning("The references have no spaces between words, so BLEU uses `tokenize: %s`.", tokenizer)
        return [replace(example, context=_Corpus(tokenizer)) for example in examples]

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        text = prediction.text.strip()
        references = example.references
        tokenizer: str = self.tokenize or "13a"
        if isinstance(example.context, _Corpus):  # it isn't if a subclass has replaced `prepare`
            tokenizer = example.context.tokenizer
        return {
            "bleu_counts": overlap.counts(overlap.sacrebleu_metric("bleu", tokenizer), text, references),
            "chrf_counts": overlap.counts(overlap.sacrebleu_metric("chrf"), text, references),
            **overlap.rouge(text, references, self.stem),
            "truncated": prediction.truncated,
        }

    def compute(self, totals: Totals) -> Mapping[str, float]:
        return {
            "bleu": overlap.corpus_score(overlap.sacrebleu_metric("bleu"), totals["bleu_counts"]),
            "chrf": overlap.corpus_score(overlap.sacrebleu_metric("chrf"), totals["chrf_counts"]),
        }


def _warn_of_unsplit_rows(examples: Sequence[Example], tokenizer: str) -> None:
    unsplit = [example for example in examples if any(map(scripts.lacks_spaces, example.references))]
    if unsplit:
        log.warning(
            "%d rows, such as %s, have no spaces between words, so BLEU's tokenizer %r takes a clause for one word. "
            "Set `tokenize` to `zh` or `char`, or `group_by` the language.",
            len(unsplit),
            unsplit[0].origin,
            tokenizer,
        )

"""sacreBLEU's and rouge-score's metrics, split into per-example counts and a corpus score.

sacreBLEU keeps that split private, so its use is confined to this module.
"""

import functools
from collections.abc import Sequence
from typing import Any, Literal

ROUGE_TYPES = {"rouge1": "rouge1", "rouge2": "rouge2", "rouge_l": "rougeL"}


@functools.cache
def sacrebleu_metric(name: Literal["bleu", "chrf"], tokenize: str = "13a") -> Any:
    from sacrebleu.metrics import BLEU, CHRF

    return BLEU(tokenize=tokenize) if name == "bleu" else CHRF()


def counts(metric: Any, prediction: str, references: Sequence[str]) -> list[int]:
    return list(metric._extract_corpus_statistics([prediction], [[reference] for reference in references])[0])


def corpus_score(metric: Any, totals: Sequence[float]) -> float:
    return float(metric._compute_score_from_stats([round(each) for each in totals]).score)


def rouge(prediction: str, references: Sequence[str], stem: bool) -> dict[str, float]:
    """Each F-measure against the reference that it is best for."""
    scores = _rouge_scorer(stem).score_multi(references, prediction)
    return {name: float(scores[rouge_type].fmeasure) for name, rouge_type in ROUGE_TYPES.items()}


@functools.cache
def _rouge_scorer(stem: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    # Passing the tokenizer keeps the library from logging through, and so configuring, the root logger.
    return rouge_scorer.RougeScorer(list(ROUGE_TYPES.values()), tokenizer=tokenizers.DefaultTokenizer(stem))

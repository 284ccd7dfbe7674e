"""sacreBLEU's and rouge-score's metrics, split into per-example counts and a corpus score.

sacreBLEU keeps that split private, so its use is confined to this module.
"""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

import regex

ROUGE_TYPES = {"rouge1": "rouge1", "rouge2": "rouge2", "rouge_l": "rougeL"}

# A word in any script but Latin, or one character of a script that has no spaces between its words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_OTHER_LETTER = r"[[\p{L}\p{Nd}]--[\p{Latin}\p{Common}]]"
_OTHER_WORD = regex.compile(
    rf"([{_OTHER_LETTER}&&[{_UNSPACED}]]\p{{M}}*|(?:[{_OTHER_LETTER}--[{_UNSPACED}]]\p{{M}}*)+)", regex.VERSION1
)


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

    latin = tokenizers.DefaultTokenizer(stem)

    class AnyScript:
        """rouge-score's own tokenizer drops all but Latin letters and digits."""

        def tokenize(self, text: str) -> list[str]:
            parts = _OTHER_WORD.split(text)  # every second one is a match
            return [
                token
                for position, part in enumerate(parts)
                for token in ([unicodedata.normalize("NFC", part).casefold()] if position % 2 else latin.tokenize(part))
            ]

    return rouge_scorer.RougeScorer(list(ROUGE_TYPES.values()), tokenizer=AnyScript())

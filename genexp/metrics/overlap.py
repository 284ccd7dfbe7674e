"""sacreBLEU's and rouge-score's metrics, split into per-example counts and a corpus score.

sacreBLEU keeps that split private, so its use is confined to this module.
"""

import functools
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal

import regex

from genexp.metrics import scripts

ROUGE_TYPES = {"rouge1": "rouge1", "rouge2": "rouge2", "rouge_l": "rougeL"}
_MIN_HAN_SHARE_OF_CHINESE = 0.9


@functools.cache
def sacrebleu_metric(name: Literal["bleu", "chrf"], tokenize: str = "13a") -> Any:
    from sacrebleu.metrics import BLEU, CHRF

    return BLEU(tokenize=tokenize) if name == "bleu" else CHRF()


def tokenizer_for(references: Sequence[str]) -> str:
    """The name of sacreBLEU's tokenizer for this text. Its default, 13a, takes a clause without spaces for one word."""
    corpus = "\n".join(references)
    if not scripts.lacks_spaces(corpus):
        return "13a"
    characters = "".join(scripts.unspaced_characters(corpus))
    # Japanese has Han characters too, but a third or more of it is kana, which `zh` doesn't split.
    is_chinese = len(regex.findall(r"\p{Han}", characters)) > _MIN_HAN_SHARE_OF_CHINESE * len(characters)
    return "zh" if is_chinese else "char"


def counts(metric: Any, prediction: str, references: Sequence[str]) -> list[int]:
    """Return one example's statistics, which `corpus_score` takes once they are summed over all examples."""
    return list(metric._extract_corpus_statistics([prediction], [[reference] for reference in references])[0])


def corpus_score(metric: Any, totals: Sequence[float]) -> float:
    return float(metric._compute_score_from_stats([round(total) for total in totals]).score)


def rouge(prediction: str, references: Sequence[str], stem: bool) -> dict[str, float]:
    """Return the F-measure of each ROUGE type, against whichever reference gives the highest."""
    scores = _rouge_scorer(stem).score_multi(references, prediction)
    return {name: float(scores[rouge_type].fmeasure) for name, rouge_type in ROUGE_TYPES.items()}


@functools.cache
def _rouge_scorer(stem: bool) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    ascii_tokenizer = tokenizers.DefaultTokenizer(stem)

    class AnyScript:
        """rouge-score's own tokenizer drops all but ASCII letters and digits, so it splits a word at each accent."""

        def tokenize(self, text: str) -> list[str]:
            if text.isascii():
                return list(ascii_tokenizer.tokenize(text))
            tokens: list[str] = []
            for word in scripts.words(unicodedata.normalize("NFC", text.casefold())):
                tokens += ascii_tokenizer.tokenize(word) if word.isascii() else [word]
            return tokens

    return rouge_scorer.RougeScorer(list(ROUGE_TYPES.values()), tokenizer=AnyScript())

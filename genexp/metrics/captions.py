"""CIDEr-D, BLEU and ROUGE-L over tokenised captions, as the COCO toolkit defines them."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

Tokens = Sequence[str]
Ngram = tuple[str, ...]

ORDERS = (1, 2, 3, 4)
_CIDER_SIGMA = 6.0
_ROUGE_BETA = 1.2
# The toolkit adds these to keep BLEU from being zero or undefined.
_TINY, _SMALL = 1e-15, 1e-9


def ngrams(tokens: Tokens, order: int) -> Counter[Ngram]:
    return Counter(zip(*(tokens[start:] for start in range(order)), strict=False))


class Cider:
    """Scores single images against the n-gram frequencies of the whole corpus's references."""

    def __init__(self, corpus: Iterable[Sequence[Tokens]]) -> None:
        self._document_frequency: Counter[Ngram] = Counter()
        self._images = 0
        for references in corpus:
            image_ngrams: set[Ngram] = set()
            for reference in references:
                for order in ORDERS:
                    image_ngrams.update(ngrams(reference, order))
            self._document_frequency.update(image_ngrams)
            self._images += 1

    def __call__(self, candidate: Tokens, references: Sequence[Tokens]) -> float:
        total = 0.0
        for order in ORDERS:
            candidate_weights = self._weights(candidate, order)
            for reference in references:
                reference_weights = self._weights(reference, order)
                overlap = sum(
                    min(weight, reference_weights[gram]) * reference_weights[gram]
                    for gram, weight in candidate_weights.items()
                    if gram in reference_weights
                )
                if overlap:
                    length_penalty = math.exp(-((len(candidate) - len(reference)) ** 2) / (2 * _CIDER_SIGMA**2))
                    total += (
                        length_penalty
                        * overlap
                        / math.hypot(*candidate_weights.values())
                        / math.hypot(*reference_weights.values())
                    )
        return 10 * total / len(ORDERS) / len(references)

    def _weights(self, tokens: Tokens, order: int) -> dict[Ngram, float]:
        """Return the TF-IDF weight of each n-gram, where a document is all the references of one image."""
        return {
            gram: count * math.log(self._images / max(1, self._document_frequency[gram]))
            for gram, count in ngrams(tokens, order).items()
        }


def bleu_counts(candidate: Tokens, references: Sequence[Tokens]) -> list[int]:
    """The candidate's length, the closest reference's, then matched and proposed n-grams of each order."""
    closest = min(map(len, references), key=lambda length: (abs(length - len(candidate)), length))
    counts = [len(candidate), closest]
    for order in ORDERS:
        proposed = ngrams(candidate, order)
        allowed: Counter[Ngram] = Counter()
        for reference in references:
            allowed |= ngrams(reference, order)
        counts += [(proposed & allowed).total(), proposed.total()]
    return counts


def bleu_scores(counts: Sequence[float]) -> list[float]:
    """BLEU-1 to BLEU-4 from `bleu_counts` summed over the corpus."""
    candidate_length, reference_length, *ngram_counts = counts
    ratio = (candidate_length + _TINY) / (reference_length + _SMALL)
    brevity = math.exp(1 - 1 / ratio) if ratio < 1 else 1.0
    precisions = [
        (matched + _TINY) / (proposed + _SMALL)
        for matched, proposed in zip(ngram_counts[::2], ngram_counts[1::2], strict=False)
    ]
    return [brevity * math.prod(precisions[:order]) ** (1 / order) for order in ORDERS]


def rouge_l(candidate: Tokens, references: Sequence[Tokens]) -> float:
    """The best precision and the best recall are taken separately, over all references."""
    common = [_longest_common_subsequence(candidate, reference) for reference in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(length / len(reference) for length, reference in zip(common, references, strict=True) if length)
    return (1 + _ROUGE_BETA**2) * precision * recall / (recall + _ROUGE_BETA**2 * precision)


def _longest_common_subsequence(left: Tokens, right: Tokens) -> int:
    previous_row = [0] * (len(right) + 1)
    for left_token in left:
        row = [0]
        for position, right_token in enumerate(right):
            row.append(
                previous_row[position] + 1 if left_token == right_token else max(previous_row[position + 1], row[-1])
            )
        previous_row = row
    return previous_row[-1]

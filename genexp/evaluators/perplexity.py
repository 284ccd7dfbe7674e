"""Perplexity of whole texts, by sliding windows, or of targets given their prompts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from genexp.backends.protocol import Model
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import IGNORED_LABEL, Encoded, Likelihood
from genexp.data.example import Example
from genexp.evaluation.base import Evaluator
from genexp.evaluation.capabilities import UsualColumns
from genexp.evaluation.metric import Metric, Totals
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.reductions import Sum

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec

_LARGEST_EXPONENT = 709  # math.exp overflows above this


@dataclass(frozen=True, kw_only=True)
class Perplexity(UsualColumns, Evaluator):
    window: int | None = None
    stride: int | None = None

    needs = ("text|target|messages",)
    reduce = dict.fromkeys(("nll", "tokens", "bytes", "correct_tokens", "sequence_accuracy"), Sum())
    metrics = {
        "perplexity": Metric("lower"),
        "loss": Metric("lower"),
        "bits_per_byte": Metric("lower"),
        "token_accuracy": Metric(),
        "sequence_accuracy": Metric(mean_of="sequence_accuracy"),
        "tokens": Metric(None),
    }
    presentation = Presentation(has_answers=False)

    def check(self) -> None:
        self.require_at_least(1, "window", "stride")
        if self.window and self.stride and self.stride > self.window:
            raise SettingError("stride", f"must be at most the window ({self.window}), or tokens would go unscored")
        if self.data.text and (self.data.prompt or self.data.target or self.data.messages):
            raise SettingError("data", "give either `text`, or `prompt` and `target`")
        if (self.window or self.stride) and (self.data.target or self.data.messages):
            raise SettingError("window", "applies to `text` only. Limit a prompt and target with `data.max_length`")

    def usual_columns(self, with_model: bool) -> Mapping[str, Sequence[str]]:
        return {} if self.data.prompt or self.data.target or self.data.messages else {"text": ("text",)}

    def requests(self, example: Example, codec: "Codec") -> Sequence[Encoded]:
        if example.text is None:
            return codec.pairs(example, example.references[0])
        if codec.kind != "causal" and not codec.image_token:
            raise GenexpError(f"the perplexity of a `text` needs a causal model. Give a {codec.kind} model a `target`.")
        return codec.windows(example, self.window, self.stride)  # type: ignore[attr-defined]

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        if codec is None:
            return examples
        return [replace(example, context=_scored_bytes(example, codec)) for example in examples]

    def predict(self, model: Model, requests: Sequence[Encoded]) -> Sequence[Likelihood]:
        return [likelihood for (likelihood,) in model.loglikelihood([[request] for request in requests])]

    def join(self, outputs: Sequence[Likelihood]) -> Likelihood:
        return Likelihood(
            nll=sum(output.nll for output in outputs),
            tokens=sum(output.tokens for output in outputs),
            correct=sum(output.correct for output in outputs),
        )

    def score(self, example: Example, prediction: Likelihood) -> Mapping[str, Any]:
        return {
            "nll": prediction.nll,
            "tokens": prediction.tokens,
            "bytes": example.context,
            "correct_tokens": prediction.correct,
            "sequence_accuracy": int(prediction.correct == prediction.tokens),
        }

    def compute(self, totals: Totals) -> Mapping[str, float]:
        loss = totals["nll"] / totals["tokens"]
        return {
            "perplexity": math.inf if loss > _LARGEST_EXPONENT else math.exp(loss),
            "loss": loss,
            "bits_per_byte": totals["nll"] / totals["bytes"] / math.log(2),
            "token_accuracy": totals["correct_tokens"] / totals["tokens"],
            "tokens": totals["tokens"],
        }


def _scored_bytes(example: Example, codec: "Codec") -> int:
    """Return the size in UTF-8 of the text that is scored, for `bits_per_byte`."""
    if example.text is not None:
        return len(example.text.encode())
    labels = np.concatenate([np.asarray(pair.labels) for pair in codec.pairs(example, example.references[0])])
    scored_text = codec.decode(labels[labels != IGNORED_LABEL].tolist())
    return max(1, len(scored_text.encode()))

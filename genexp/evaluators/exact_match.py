"""Does the generated answer equal a reference?"""

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import regex

from genexp import compat
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Answer, Generation
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator, Metric, Samples
from genexp.evaluation.capabilities import AdaptsToSamples, RightOrWrong
from genexp.evaluation.reductions import Reduction, Sum
from genexp.evaluation.saved_answers import expected_calls, with_calls, with_reference_calls
from genexp.metrics import answers
from genexp.metrics.answers import Normalization
from genexp.metrics.calls import same_calls
from genexp.metrics.maths import Expression, read_expression

if TYPE_CHECKING:
    from genexp.codecs.codec import Codec


@dataclass(frozen=True, kw_only=True)
class ExactMatch(RightOrWrong, AdaptsToSamples, GenerationEvaluator):
    extract: str | None = None
    extract_which: Literal["first", "last"] = "first"
    normalize: Normalization | tuple[Normalization, ...] = ()
    pass_at: tuple[int, ...] | None = None

    needs = (*GenerationEvaluator.needs, "target|messages")
    _votes: ClassVar[bool] = True

    def check(self) -> None:
        try:
            regex.compile(self.extract or "")
        except regex.error as error:
            raise SettingError("extract", f"not a regular expression: {error}") from None
        if "math" in self._steps and not importlib.util.find_spec("math_verify"):
            raise SettingError("normalize", "`math` needs math-verify. Install genexp with its `math` extra.")
        samples = self.generate.num_return_sequences
        if self.pass_at and not (self.generate.do_sample and all(1 <= k <= samples for k in self.pass_at)):
            raise SettingError(
                "pass_at", "needs generate.do_sample, and each k from 1 to generate.num_return_sequences"
            )

    @property
    def reduce(self) -> Mapping[str, Reduction]:
        return dict.fromkeys(self.metrics, Sum())

    @property
    def metrics(self) -> Mapping[str, Metric]:
        names = ("exact_match", "token_f1", *(f"pass@{k}" for k in self._ks), *["majority"] * self._has_majority)
        return {name: Metric(mean_of=name) for name in names} | {"truncated": Metric(None, mean_of="truncated")}

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        reads_calls = codec is None or codec.continues_prompt
        return [with_reference_calls(each, codec) if each.tools and reads_calls else each for each in examples]

    def saved_prediction(self, example: Example) -> Generation:
        saved = super().saved_prediction(example)
        return with_calls(saved) if example.tools or expected_calls(example) else saved

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        expected = self._expected(example)
        found = [
            self._extracted(each.text, example) if _may_be_right(each, example) else None for each in prediction.answers
        ]
        given = [self._normalized(each) for each in found if each is not None]
        samples = len(found)

        def is_right(answer: Expression) -> bool:
            return any(self._same(answer, each) for each in expected)

        correct = sum(map(is_right, given))
        voters = [each for each in given if each.text or example.spec.unanswerable]
        shown = given[0].text if found[0] is not None and "math" in self._steps else found[0]
        return {
            **({"answer": shown} if self.extract or "math" in self._steps else {}),
            "exact_match": correct / samples,
            "token_f1": sum(max(answers.token_f1(one.text, each.text) for each in expected) for one in given) / samples,
            **{f"pass@{k}": answers.pass_at_k(samples, correct, k) for k in self._ks},
            **(
                {"majority": int(bool(voters) and is_right(answers.most_common(voters, self._same)))}
                if self._has_majority
                else {}
            ),
            "truncated": prediction.truncated,
        }

    def is_right(self, example: Example, answer: Answer, reference: str | None) -> bool:
        if not _may_be_right(answer, example):
            return False
        # A reference that `extract` doesn't match is a bare answer, so what was made from it is one too.
        is_bare = reference is not None and self._extracted(reference, example) is None
        text = answer.text if is_bare else self._extracted(answer.text, example)
        if text is None:
            return False
        given = self._normalized(text)
        return any(self._same(given, expected) for expected in self._expected(example))

    def for_samples(self, samples: Samples) -> "ExactMatch":
        return compat.without_vote(self) if self._has_majority and "majority" not in samples[0] else self

    @property
    def _has_majority(self) -> bool:
        return self.generate.do_sample and self._votes

    @property
    def _steps(self) -> Sequence[Normalization]:
        return (self.normalize,) if isinstance(self.normalize, str) else self.normalize

    @property
    def _ks(self) -> Sequence[int]:
        if not self.generate.do_sample:
            return ()
        return self.pass_at or sorted({1, self.generate.num_return_sequences})

    def _expected(self, example: Example) -> list[Expression]:
        """A reference may be a worked solution to extract from, or already the bare answer."""
        return [self._normalized(self._extracted(text, example) or text) for text in example.references]

    def _extracted(self, text: str, example: Example) -> str | None:
        if not self.extract or (example.spec.unanswerable and not text.strip()):
            return text
        try:
            return answers.extract(text, self.extract, self.extract_which)
        except TimeoutError:
            raise GenexpError(
                f"{example.origin}: `extract` took over {answers.EXTRACT_SECONDS} seconds on {text[:60]!r}. "
                "It backtracks: avoid a repeat within a repeat, as in (a+)+."
            ) from None

    def _normalized(self, text: str) -> Expression:
        text = answers.normalize(text, self._steps)
        return read_expression(text) if "math" in self._steps else Expression([], text)

    def _same(self, answer: Expression, reference: Expression) -> bool:
        return answer.equals(reference) if "math" in self._steps else answer.text == reference.text


def _may_be_right(answer: Answer, example: Example) -> bool:
    """A reference that only calls a tool has no text, which any empty answer would match."""
    return not (answer.unfinished or answer.malformed) and same_calls(answer.tool_calls, expected_calls(example))

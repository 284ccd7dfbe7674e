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
        if self._compares_as_math and not importlib.util.find_spec("math_verify"):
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
        names = ["exact_match", "token_f1", *(f"pass@{k}" for k in self._pass_at_ks)]
        if self._has_majority:
            names.append("majority")
        return {name: Metric(mean_of=name) for name in names} | {"truncated": Metric(None, mean_of="truncated")}

    def prepare(self, examples: Sequence[Example], codec: "Codec | None") -> Sequence[Example]:
        """In a row with tools, calls that the reference writes as text are read as calls."""
        if codec is not None and not codec.continues_prompt:  # an encoder-decoder's answers aren't searched for calls
            return examples
        return [with_reference_calls(example, codec) if example.tools else example for example in examples]

    def saved_prediction(self, example: Example) -> Generation:
        saved = super().saved_prediction(example)
        return with_calls(saved) if example.tools or expected_calls(example) else saved

    def score(self, example: Example, prediction: Generation) -> Mapping[str, Any]:
        """With several samples, `exact_match` and `token_f1` are their means."""
        references = [self._comparable(text) for text in self._bare_references(example)]
        extracted = [
            self._extract(answer.text, example) if _may_be_right(answer, example) else None
            for answer in prediction.answers
        ]
        comparable = [None if text is None else self._comparable(text) for text in extracted]
        candidates = [candidate for candidate in comparable if candidate is not None]
        samples = len(extracted)

        def matches(candidate: Expression) -> bool:
            return any(self._same(candidate, reference) for reference in references)

        def best_f1(candidate: Expression) -> float:
            return max(answers.token_f1(candidate.text, reference.text) for reference in references)

        by_answer = []
        for text, candidate in zip(extracted, comparable, strict=True):
            columns: dict[str, Any] = {"exact_match": int(candidate is not None and matches(candidate))}
            if self._compares_as_math and candidate is not None:
                columns["answer"] = candidate.text
            elif self.extract or self._compares_as_math:
                columns["answer"] = text
            by_answer.append(columns)

        fields: dict[str, Any] = {"answer": by_answer[0]["answer"]} if "answer" in by_answer[0] else {}
        if samples > 1:
            fields["by_answer"] = by_answer
        correct = sum(columns["exact_match"] for columns in by_answer)
        fields["exact_match"] = correct / samples
        fields["token_f1"] = sum(map(best_f1, candidates)) / samples
        for k in self._pass_at_ks:
            fields[f"pass@{k}"] = answers.pass_at_k(samples, correct, k)
        if self._has_majority:
            votes = [candidate for candidate in candidates if candidate.text or example.spec.unanswerable]
            fields["majority"] = int(bool(votes) and matches(answers.most_common(votes, self._same)))
        return fields | {"truncated": prediction.truncated}

    def is_right(self, example: Example, answer: Answer, reference: str | None) -> bool:
        if not _may_be_right(answer, example):
            return False
        # A reference that `extract` doesn't match is a bare answer, so what was made from it is one too.
        is_bare = reference is not None and self._extract(reference, example) is None
        text = answer.text if is_bare else self._extract(answer.text, example)
        if text is None:
            return False
        # Parsing maths is slow. Equal texts don't need it, and an empty text equals no other.
        references, normalized = self._bare_references(example), answers.normalize(text, self._steps)
        if any(answers.normalize(reference, self._steps) == normalized for reference in references):
            return True
        if not (normalized and self._compares_as_math):
            return False
        return any(self._same(self._comparable(text), self._comparable(reference)) for reference in references)

    def for_samples(self, samples: Samples) -> "ExactMatch":
        return compat.without_vote(self) if self._has_majority and "majority" not in samples[0] else self

    @property
    def _has_majority(self) -> bool:
        return self.generate.do_sample and self._votes

    @property
    def _steps(self) -> Sequence[Normalization]:
        return (self.normalize,) if isinstance(self.normalize, str) else self.normalize

    @property
    def _compares_as_math(self) -> bool:
        return "math" in self._steps

    @property
    def _pass_at_ks(self) -> Sequence[int]:
        if not self.generate.do_sample:
            return ()
        return self.pass_at or sorted({1, self.generate.num_return_sequences})

    def _bare_references(self, example: Example) -> list[str]:
        """A reference may be a worked solution to extract from, or already the bare answer."""
        return [self._extract(text, example) or text for text in example.references]

    def _extract(self, text: str, example: Example) -> str | None:
        """Return the part of the text that `extract` picks, or None if it matches nothing."""
        if not self.extract or (example.spec.unanswerable and not text.strip()):
            return text
        try:
            return answers.extract(text, self.extract, self.extract_which)
        except TimeoutError:
            raise GenexpError(
                f"{example.origin}: `extract` took over {answers.EXTRACT_SECONDS} seconds on {text[:60]!r}. "
                "It backtracks: avoid a repeat within a repeat, as in (a+)+."
            ) from None

    def _comparable(self, text: str) -> Expression:
        """Return the normalised text, which under `math` is also parsed."""
        text = answers.normalize(text, self._steps)
        return read_expression(text) if self._compares_as_math else Expression([], text)

    def _same(self, answer: Expression, reference: Expression) -> bool:
        return answer.equals(reference) if self._compares_as_math else answer.text == reference.text


def _may_be_right(answer: Answer, example: Example) -> bool:
    """Whether it is complete and makes the expected tool calls. Otherwise an empty text could match a bare call."""
    return not (answer.unfinished or answer.malformed) and same_calls(answer.tool_calls, expected_calls(example))

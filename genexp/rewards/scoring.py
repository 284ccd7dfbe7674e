"""A reward function for TRL that gives each completion its evaluator's own score."""

from __future__ import annotations

import copy
import logging
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from genexp.backends.stopping import StopConditions
from genexp.codecs.codec import Codec
from genexp.core import ranks, secrets
from genexp.core.errors import GenexpError, SettingError, describe, under_key
from genexp.core.requests import Encoded, Generation
from genexp.data.example import Example
from genexp.data.spec import DataSpec
from genexp.evaluation.base import GenerationEvaluator, encoded_parts, presentation_of
from genexp.evaluation.capabilities import AdaptsToSamples, LeavesOutRows, MetricsKnownLate, has
from genexp.evaluation.columns import needs_references
from genexp.evaluation.rank_errors import attempt
from genexp.evaluation.sample import Sample
from genexp.evaluation.score import score_all
from genexp.evaluation.task_setup import prepare_examples
from genexp.rewards.settings import Reward, field_of

if TYPE_CHECKING:
    from transformers import GenerationConfig

log = logging.getLogger(__name__)

# A reward that is still rare ties in most groups, so a few ties are no news.
_GROUPS_BEFORE_WARNING = 20


class Case(NamedTuple):
    """A training row as a reward knows it."""

    evaluator: GenerationEvaluator
    example: Example
    """As the evaluator's `prepare` returned it."""


def cases_for(reward: Reward, spec: DataSpec, examples: Sequence[Example], codec: Codec) -> list[Case]:
    """Return a case for each of one dataset's examples, which the evaluator checks as it would its own."""
    with under_key(reward.key):
        evaluator = replace(reward.evaluator, data=spec)
        if needs_references(evaluator) and not (spec.target or spec.messages):
            raise GenexpError(f"compares an answer with its reference, so {spec.source} needs `target`")
        if has(evaluator, LeavesOutRows):
            for index, reason in evaluator.left_out(examples, codec).items():
                raise GenexpError(f"{examples[index].origin}: no reward can be given to rows that {reason}")
        cases = [Case(evaluator, example) for example in prepare_examples(evaluator, examples, codec)]
        plain_request = replace(examples[0], spec=_uncut(spec))
        if not np.array_equal(_request(cases[0], codec).ids, codec.prompt(plain_request, room=1).ids):
            raise GenexpError(
                f"{type(evaluator).__name__} asks with a prompt of its own, which training wouldn't use. "
                "Write that prompt under `data`"
            )
        return cases


def _request(case: Case, codec: Codec) -> Encoded:
    """Return the evaluator's request, whose end and whose tools decide how an answer is parsed."""
    example = replace(case.example, spec=_uncut(case.example.spec))
    evaluator = copy.copy(case.evaluator)  # Unlike `replace`, this keeps whatever `prepare` has left on it.
    object.__setattr__(evaluator, "generate", replace(evaluator.generate, max_new_tokens=1))
    return encoded_parts(evaluator.requests(example, codec))[0]


def _uncut(spec: DataSpec) -> DataSpec:
    """Training has fitted the prompt already. A reward reads only its end, and so must never refuse it as too long."""
    return replace(spec, rows=None, too_long="skip", max_length=None)


class TokenReader:
    """Reads a completion's tokens as evaluation reads those that it generated itself."""

    def __init__(
        self,
        reward: Reward,
        codec: Codec,
        generation_config: GenerationConfig | None,
        max_completion_length: int | None,
    ) -> None:
        self._reward, self._codec, self._generation_config = reward, codec, generation_config
        self._max_completion_length = max_completion_length
        self._stopping: dict[tuple[bool, int], StopConditions] = {}

    def read(self, cases: Sequence[Case], completions: Sequence[Sequence[int]]) -> list[Generation]:
        generations = []
        prompts: dict[int, Encoded] = {}
        for case, tokens in zip(cases, completions, strict=True):
            if id(case) not in prompts:  # A group's completions share their prompt.
                prompts[id(case)] = _request(case, self._codec)
            generations.append(self._generation(list(tokens), prompts[id(case)]))
        return generations

    def _generation(self, tokens: list[int], prompt: Encoded) -> Generation:
        limit = self._max_completion_length
        if limit is None:  # A script's limit is unknown, but a completion with no end token has reached it.
            has_ended = not tokens or tokens[-1] in self._stop_conditions(prompt.chat, 1).ids
            limit = 2**31 if has_ended else len(tokens)
        limit = min(limit, self._reward.max_new_tokens or limit)
        stopping = self._stop_conditions(prompt.chat, limit)
        tokens = tokens[:limit]
        if stopping.has_stop_strings:
            # TRL writes on past a stop string, where evaluation would have stopped.
            ends = (end for end in range(1, len(tokens)) if stopping.has_stop_string(tokens[:end], prompt))
            tokens = tokens[: next(ends, len(tokens))]
        answer, truncated = stopping.answer(tokens, prompt)
        return Generation.of([answer], float(truncated))

    def _stop_conditions(self, chat: bool, limit: int) -> StopConditions:
        if (chat, limit) not in self._stopping:
            options = replace(self._reward.evaluator.generate, max_new_tokens=limit)
            self._stopping[chat, limit] = StopConditions(self._codec, options, self._generation_config, chat)
        return self._stopping[chat, limit]


class RewardFunction:
    """What TRL calls. A subclass says how TRL's arguments become cases and answers."""

    def __init__(self, reward: Reward, evaluators: Sequence[GenerationEvaluator]) -> None:
        """`evaluators` are those of all cases. A mix has one for each dataset."""
        self.__name__ = reward.name
        self.reward = reward
        self._evaluators = evaluators
        self._field_and_sign: tuple[str, int] | None = None
        self._tied_groups = 0
        self._watches_groups = reward.weight != 0  # A reward with no weight is only there for its curve.

    def answered(self, columns: dict[str, Any]) -> list[tuple[Case, Generation]]:
        raise NotImplementedError

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float | None]:
        """Return a reward for each completion. Under a trainer, every rank must call this."""
        columns |= {"prompts": prompts, "completions": completions}
        state = columns.get("trainer_state")
        if state is None:  # It is called by hand, perhaps on one rank alone.
            return self._rewards(columns)
        rewards = attempt(lambda: self._rewards(columns)).value_if_no_rank_failed()
        if self._watches_groups:
            self._warn_if_constant(prompts, rewards, is_last_step=state.global_step + 1 >= state.max_steps)
        return rewards

    def _rewards(self, columns: dict[str, Any]) -> list[float | None]:
        try:
            answered = self.answered(columns)
            return [
                self._value(sample, case) for (case, _), sample in zip(answered, self._samples(answered), strict=True)
            ]
        except SettingError:
            raise
        except GenexpError as error:
            raise GenexpError(secrets.scrub(f"{self.reward.key}: {error}")) from error.__cause__

    def _samples(self, answered: Sequence[tuple[Case, Generation]]) -> list[Sample]:
        samples: dict[int, Sample] = {}
        # Every rank goes through all the evaluators, even with nothing to score, since ranks take turns at a judge.
        for evaluator in self._evaluators:
            positions = [position for position, (case, _) in enumerate(answered) if case.evaluator is evaluator]
            pairs = [(answered[position][0].example, answered[position][1]) for position in positions]
            samples.update(zip(positions, _scored(evaluator, pairs), strict=True))
        return [samples[position] for position in range(len(answered))]

    def _value(self, sample: Sample, case: Case) -> float | None:
        origin = case.example.origin
        if sample.get("failed") and "failed" in presentation_of(case.evaluator).no_score_when:
            raise GenexpError(f"{origin}: the answer couldn't be scored. {sample.get('error') or sample.get('reason')}")
        field, sign = self._field_and_sign = self._field_and_sign or self._find_field(sample)
        if field not in sample:
            raise GenexpError(f"{origin}: the scores have no {field!r}")
        value = sample[field]
        if value is None:
            # TRL leaves such an answer out, as an evaluation does with a verdict that can't be read.
            log.warning("%s: %s: an answer gets no reward. %.200s", self.reward.key, origin, sample.get("reason", ""))
            return None
        if not math.isfinite(value):
            raise GenexpError(f"{origin}: the reward is {value}, for the answer {str(sample.prediction)[:200]!r}")
        return sign * float(value)

    def _find_field(self, sample: Sample) -> tuple[str, int]:
        """Return the sample's field that holds the reward, and -1 if less of it is better, or else 1."""
        evaluator: Any = self.reward.evaluator
        metric, key = self.reward.metric, self.reward.key
        if has(evaluator, MetricsKnownLate) and has(evaluator, AdaptsToSamples):
            evaluator = evaluator.for_samples([sample])
        if metric is None:
            names = [name for name, declared in evaluator.metrics.items() if declared.better]
            if len(names) > 1:
                raise SettingError(f"{key}.metric", f"must say which of these is the reward: {', '.join(names)}")
            metric = names[0]
        return field_of(evaluator, metric, key), -1 if evaluator.metrics[metric].better == "lower" else 1

    def _warn_if_constant(self, prompts: Sequence[Any], rewards: Sequence[float | None], is_last_step: bool) -> None:
        """Warn once if no group's completions have ever differed in this reward, since GRPO learns only from that."""
        # A group's completions follow one another, and may go on in the next rank's batch.
        own = [(zlib.crc32(repr(prompt).encode()), reward) for prompt, reward in zip(prompts, rewards, strict=True)]
        everyone = [entry for batch in ranks.all_gather(own) for entry in batch]
        for _, group in groupby(everyone, key=lambda entry: entry[0]):
            if len({reward for _, reward in group if reward is not None}) > 1:
                self._watches_groups = False
                return
            self._tied_groups += 1
        if self._tied_groups >= _GROUPS_BEFORE_WARNING or is_last_step:
            self._watches_groups = False
            if ranks.rank() == 0:
                log.warning(
                    "%s: %s has not varied within any of %d groups, so it teaches nothing so far. The last values "
                    "were %s. The prompts may be too hard or too easy, or the answers cut off or in another form.",
                    self.reward.key,
                    self.__name__,
                    self._tied_groups,
                    sorted({reward for _, reward in everyone if reward is not None})[:5],
                )


def _scored(evaluator: GenerationEvaluator, pairs: Sequence[tuple[Example, Generation]]) -> list[Sample]:
    """Return the evaluator's samples. Whatever it raises becomes an error that names the row."""
    samples: list[Sample] = []
    try:
        for sample in score_all(evaluator, pairs, advance=lambda _: None):
            samples.append(sample)
    except Exception as error:
        if len(samples) == len(pairs):  # No row is at fault.
            raise
        origin, message = pairs[len(samples)][0].origin, describe(error)
        raise GenexpError(message if origin in message else f"{origin}: {message}") from error
    return samples

"""`genexp.reward`: an evaluator as a reward function in the user's own TRL script."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from genexp.codecs.kinds import make_codec
from genexp.core import secrets
from genexp.core.errors import GenexpError, SettingError
from genexp.core.requests import Answer, Generation
from genexp.data.conversations import read_conversation
from genexp.data.rendering import Renderer
from genexp.data.row import Row, is_blank, matching_columns
from genexp.data.spec import DataSpec
from genexp.evaluation.base import Evaluator
from genexp.evaluation.columns import needs_references
from genexp.evaluation.task_setup import prepare_examples
from genexp.rewards.scoring import Case, RewardFunction, TokenReader
from genexp.rewards.settings import Reward, build_reward

if TYPE_CHECKING:
    from genexp.codecs.codec import Processor

_KEY = "reward"
_DATA_KEYS = ("target", "tools", "template_args", "unanswerable")
_TARGET_COLUMNS = ("answer", "solution", "ground_truth", "target", "reference", "references")
_TRL_ARGUMENTS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
    "environments",
)


def reward(spec: Evaluator | Mapping[str, Any], tokenizer: Processor | None = None) -> RewardFunction:
    """Return a reward function for TRL's trainers that gives each completion the evaluator's score.

    `spec` is an evaluator's config without `data`, such as `{"type": "exact_match"}`. The reference comes from the
    dataset's column `answer`, `solution` or `ground_truth`, or from the one that `"data": {"target": ...}` names.
    With the `tokenizer`, reasoning and tool calls are read from the tokens, in the syntax of its chat template.
    """
    if isinstance(spec, Mapping):
        secrets.remember(spec)
        if "weight" in spec:
            raise SettingError(f"{_KEY}.weight", "in a script, give the weights to TRL, as `reward_weights`")
        for name in spec.get("data") or {}:
            if name not in _DATA_KEYS:
                raise SettingError(
                    f"{_KEY}.data.{name}", f"TRL gives the rows. `data` takes only {', '.join(_DATA_KEYS)}"
                )
        # Whether the prompts are conversations shows only later, and `tools` is refused for those that aren't.
        spec = {**spec, "data": {**(spec.get("data") or {}), "chat": True}}
    return _RewardOfColumns(build_reward(spec, _KEY), tokenizer)


class _RewardOfColumns(RewardFunction):
    def __init__(self, reward: Reward, tokenizer: Processor | None) -> None:
        super().__init__(reward, [reward.evaluator])
        self._codec = make_codec("causal", PreTrainedConfig(), tokenizer) if tokenizer else None
        self._reader = TokenReader(reward, self._codec, None, None) if self._codec else None
        if reward.max_new_tokens and not tokenizer:
            raise SettingError(f"{_KEY}.generate.max_new_tokens", "counts tokens, so give genexp.reward the tokenizer")

    def answered(self, columns: dict[str, Any]) -> list[tuple[Case, Generation]]:
        rows = _rows(columns)
        render = Renderer(self._spec(rows))
        examples = [render(row, index) for index, row in enumerate(rows)]
        evaluator = self.reward.evaluator
        cases = [Case(evaluator, example) for example in prepare_examples(evaluator, examples, self._codec)]
        completions = columns["completions"]
        # Where TRL has run tools, a completion is several turns, and the last one is the answer.
        are_single_turns = all(isinstance(completion, str) or len(completion) == 1 for completion in completions)
        if self._reader and "completion_ids" in columns and are_single_turns:
            generations = self._reader.read(cases, columns["completion_ids"])
        else:
            generations = [_read(case, completion) for case, completion in zip(cases, completions, strict=True)]
        return list(zip(cases, generations, strict=True))

    def _spec(self, rows: Sequence[Row]) -> DataSpec:
        evaluator = self.reward.evaluator
        fields = {name: getattr(evaluator.data, name) for name in _DATA_KEYS}
        fields["target"] = fields["target"] or _target_column(rows)
        if not fields["target"] and needs_references(evaluator):
            raise SettingError(
                f"{_KEY}.data.target", f"must name the column of references, among {list(rows[0].values)}"
            )
        if isinstance(rows[0].values["prompt"], str):
            return DataSpec(prompt="prompt", target=fields["target"], unanswerable=fields["unanswerable"])
        return DataSpec(messages="prompt", **fields)


def _rows(columns: Mapping[str, Any]) -> list[Row]:
    """Return the dataset's rows, from TRL's list for each column. TRL gives no row numbers, so prompts name them."""
    dataset_columns = {name: cells for name, cells in columns.items() if name not in _TRL_ARGUMENTS}
    rows = []
    for position, prompt in enumerate(columns["prompts"]):
        values = {"prompt": prompt} | {name: cells[position] for name, cells in dataset_columns.items()}
        question = str(prompt if isinstance(prompt, str) else prompt[-1].get("content"))
        shown = question if len(question) <= 120 else f"{question[:40]}[...]{question[-80:]}"
        with_id = f"the id {values['id']!r} and " if "id" in values else ""
        rows.append(Row(values, f"the row with {with_id}the prompt {shown!r}", columnar=True))
    return rows


def _target_column(rows: Sequence[Row]) -> str | None:
    """Return the usual column of references that the rows have. Raise if there are several, and they differ."""
    candidates = [column for name in _TARGET_COLUMNS for column in matching_columns(name, rows[0].values)]
    for row in rows:
        if len({repr(row.values[column]) for column in candidates}) > 1:
            raise SettingError(f"{_KEY}.data.target", f"must say which of {candidates} holds the references")
    return candidates[0] if candidates else None


def _read(case: Case, completion: Any) -> Generation:
    """Read a completion that TRL has decoded, as `mode=score` reads a saved prediction."""
    if not isinstance(completion, str):
        turns = [turn for turn in completion if turn.get("role") == "assistant"]
        if not turns:
            raise GenexpError(f"{case.example.origin}: the completion has no assistant's turn")
        (turn,) = read_conversation([{"content": ""} | _filled(turns[-1])], case.example.origin).messages
        if "tool_calls" in turn:
            calls = tuple(call["function"] for call in turn["tool_calls"])
            text = case.evaluator.generate.cut_at_stop(turn["content"])
            return Generation.of([Answer(text, turn.get("reasoning_content", ""), calls)])
        completion = turn["content"]
    return case.evaluator.saved_prediction(replace(case.example, prediction=completion))


def _filled(turn: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in turn.items() if isinstance(value, str) or not is_blank(value)}

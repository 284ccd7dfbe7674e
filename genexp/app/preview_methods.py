"""The part of `mode=preview` for DPO's pairs, and for GRPO's prompts and rewards."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from genexp.app.preview_sources import show_sources
from genexp.app.preview_text import ROWS_SHOWN, marked, shortened, show_lengths
from genexp.codecs.audit import Audit, warn_of_unused_keys
from genexp.codecs.codec import Codec
from genexp.core.errors import GenexpError, under_key
from genexp.data.example import Example
from genexp.data.spec import DataSpec, MixPart
from genexp.evaluation.capabilities import NamesColumns, ReadsWholeRow, has
from genexp.evaluation.saved_answers import expected_calls
from genexp.rewards.scoring import cases_for
from genexp.rewards.settings import Reward
from genexp.tracking import console
from genexp.training.dataset import SequenceLayout
from genexp.training.sequences import streamed, with_usual_columns
from genexp.training.trl_data import PairLayout, PromptLayout

log = logging.getLogger(__name__)


def show_pairs(part: MixPart, codec: Codec) -> tuple[int, int]:
    """Show one source of pairs. Return the numbers of its pairs and of its answers' tokens."""
    decode = codec.tokenizer.decode
    lengths: dict[str, list[int]] = {"prompt": [], "chosen": [], "rejected": []}
    cut_count = 0
    with under_key(part.key):
        spec = with_usual_columns(part.spec, codec, "dpo")
        for number, row in enumerate(_rows(PairLayout(), spec, codec, part.key)):
            if number < ROWS_SHOWN:
                console.say(f"\n-- {row['origin']}\n{shortened(decode(row['prompt_ids']))}")
                console.say(f"chosen:   {marked(shortened(decode(row['chosen_ids'])))}")
                console.say(f"rejected: {marked(shortened(decode(row['rejected_ids'])))}")
            for name, values in lengths.items():
                values.append(len(row[f"{name}_ids"]))
            cut_count += row["cut"]
        pair_count = len(lengths["prompt"])
        longer = sum(chosen > rejected for chosen, rejected in zip(lengths["chosen"], lengths["rejected"], strict=True))
        console.say(f"\n{pair_count:,} pairs, {cut_count:,} of them cut to fit.")
        console.say(f"The chosen answer is the longer one in {longer / pair_count:.0%} of them.")
        show_lengths(lengths)
        show_sources(spec, {})
    return pair_count, sum(lengths["chosen"]) + sum(lengths["rejected"])


def show_prompts(part: MixPart, codec: Codec, rewards: Sequence[Reward], max_completion_length: int) -> tuple[int, int]:
    """Show one source of prompts. Return their number twice, since nobody knows yet how long the answers will be."""
    lengths = []
    cut_count = 0
    with under_key(part.key):
        spec = with_usual_columns(part.spec, codec, "grpo")
        examples = list(streamed(spec))
    cases_by_reward = [cases_for(reward, spec, examples, codec) for reward in rewards]
    with under_key(part.key):
        for number, row in enumerate(_rows(PromptLayout(max_completion_length), spec, codec, part.key)):
            if number < ROWS_SHOWN:
                console.say(f"\n-- {row['origin']}\n{shortened(codec.tokenizer.decode(row['prompt'].tolist()))}")
                _show_reference(cases[row["index"]].example for cases in cases_by_reward)
            lengths.append(row["length"])
            cut_count += row["cut"]
        console.say(f"\n{len(lengths):,} prompts, {cut_count:,} of them cut to leave {max_completion_length:,} tokens.")
        show_lengths({"prompt": lengths})
        _show_sources_of_rewards(spec, rewards)
    return len(lengths), len(lengths)


def show_rewards(rewards: Sequence[Reward]) -> None:
    console.say("\n== trainer.reward")
    lines = [[reward.name, reward.metric or "what the function returns", f"{reward.weight:g}"] for reward in rewards]
    console.table(["reward", "metric", "weight"], lines)


def _rows(layout: SequenceLayout, spec: DataSpec, codec: Codec, key: str) -> Iterator[dict[str, Any]]:
    """Yield the rows that training would cache, and then log the warnings that it would give."""
    console.say(f"\n== {key}")
    warn_of_unused_keys(spec, codec, key)
    audit = Audit(codec, spec)
    rows = layout.rows(spec, codec, audit, None)
    first = next(rows, None)
    if first is None:
        raise GenexpError(" ".join(["no row is left to train on.", *audit.findings.warnings(spec.source)]))
    yield from itertools.chain([first], rows)
    for warning in audit.findings.warnings(key):
        log.warning("%s", warning)


def _show_reference(as_each_reward_reads_it: Iterable[Example]) -> None:
    shown = []
    for example in as_each_reward_reads_it:
        calls = expected_calls(example)
        shown.append(str(calls) if calls else str(list(example.references)))
    for reference in dict.fromkeys(shown):
        if reference != "[]":
            console.say(f"-> {shortened(reference)}")


def _show_sources_of_rewards(spec: DataSpec, rewards: Sequence[Reward]) -> None:
    also_named = {}
    for reward in rewards:
        if has(reward.evaluator, NamesColumns):
            for key, columns in reward.evaluator.named_columns().items():
                also_named[f"{reward.key}.{key}"] = columns
    show_sources(spec, also_named, ["reference_calls"])
    evaluators = [reward.evaluator for reward in rewards]
    if any(has(one, ReadsWholeRow) or not type(one).__module__.startswith("genexp.") for one in evaluators):
        console.say("Your own code gets the whole row, so it may read any column.")

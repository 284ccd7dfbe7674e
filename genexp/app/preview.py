"""`mode=preview`: what the model would read and learn from, shown without loading its weights."""

import itertools
import logging
from collections.abc import Iterable, Sequence

import numpy as np
import transformers

from genexp.app.preflight import uses_a_model
from genexp.app.preview_sources import show_sources, show_sources_of_task
from genexp.app.preview_text import CLOSE, OPEN, ROWS_SHOWN, marked, shortened, show_lengths
from genexp.codecs.audit import Audit, warn_of_unused_keys
from genexp.codecs.chat.sequences import TURN_BY_TURN
from genexp.codecs.codec import Codec
from genexp.codecs.encoders import ClassifierCodec
from genexp.core.errors import under_key
from genexp.core.requests import IGNORED_LABEL, Encoded
from genexp.data.example import Example
from genexp.data.spec import MixPart
from genexp.evaluation.base import encoded_parts
from genexp.evaluation.predict import Requests
from genexp.evaluation.task import Task
from genexp.evaluation.task_setup import make_tasks
from genexp.models.blueprint import open_model
from genexp.runs import lineage
from genexp.runs.config import RunConfig
from genexp.tracking import console
from genexp.training.sequences import labels_in, training_sequences, with_usual_columns

log = logging.getLogger(__name__)

# TRL's own default.
_MAX_COMPLETION_LENGTH = 512


def preview(config: RunConfig) -> None:
    if not uses_a_model(config):
        for task in make_tasks(config.evaluators, None):
            console.say(f"\n== eval.{task.name}")
            show_sources_of_task(task)
            console.say(f"{len(task.examples):,} examples, with saved predictions.")
            _show_ceiling(task)
        return
    transformers.utils.logging.set_verbosity_error()
    with under_key("data"):
        labels = labels_in(config) if config.has_training_data else None
    codec = open_model(lineage.with_selected_model(config.model), labels).codec
    console.say(f"Tokens between {OPEN} and {CLOSE} carry loss, or are scored.")
    parts = config.data.parts if config.has_training_data else []
    sizes = [_show_part(part, codec, config) for part in parts]
    if len(parts) > 1:
        _show_mix(parts, sizes, knows_tokens=not config.rewards)
    if config.rewards:
        from genexp.app.preview_methods import show_rewards

        show_rewards(config.rewards)
    for task in make_tasks(config.evaluators, codec):
        units = task.predictor.units if isinstance(task.predictor, Requests) else []
        sequences = (sequence for unit in units for sequence in encoded_parts(unit.request))
        _show_sequences(f"eval.{task.name}", sequences, codec, task.examples)
        show_sources_of_task(task)
        _show_ceiling(task)


def _show_ceiling(task: Task) -> None:
    if "ceiling" in task.counts:
        console.say(f"ceiling: {task.counts['ceiling']:.4f}, the score of a model that writes every reference.")


def _show_part(part: MixPart, codec: Codec, config: RunConfig) -> tuple[int, int]:
    method = config.method
    if method == "sft":
        return _show_training(part, codec)
    from genexp.app.preview_methods import show_pairs, show_prompts  # It imports `datasets`, which takes a second.

    if method == "dpo":
        return show_pairs(part, codec)
    return show_prompts(
        part, codec, config.rewards, config.trainer.get("max_completion_length") or _MAX_COMPLETION_LENGTH
    )


def _show_training(part: MixPart, codec: Codec) -> tuple[int, int]:
    """Show one source of training data. Return the numbers of its sequences and of its tokens with loss."""
    with under_key(part.key):
        spec = with_usual_columns(part.spec, codec)
        warn_of_unused_keys(spec, codec, part.key)
        audit = Audit(codec, spec)
        size = _show_sequences(part.key, training_sequences(spec, codec, audit), codec)
        show_sources(spec, {})
    if spec.messages:
        console.say(_how_turns_are_trained(audit.findings.rows[TURN_BY_TURN]))
    for warning in audit.findings.warnings(part.key):
        log.warning("%s", warning)
    return size


def _show_mix(parts: Sequence[MixPart], sizes: Sequence[tuple[int, int]], knows_tokens: bool) -> None:
    """Show what each part's weight comes to, in rows, in tokens with loss and in passes over its data."""
    rows, tokens = np.array(sizes, dtype=float).clip(min=1).T
    row_shares = np.array([part.weight for part in parts]) / sum(part.weight for part in parts)
    tokens_per_drawn_row = row_shares * tokens / rows
    token_shares = tokens_per_drawn_row / tokens_per_drawn_row.sum()
    passes = row_shares * rows.sum() / rows
    lines = []
    for index, part in enumerate(parts):
        shares = [f"{row_shares[index]:.1%}", f"{token_shares[index]:.1%}" if knows_tokens else "unknown"]
        lines.append([part.spec.source, int(rows[index]), *shares, f"{passes[index]:.2f}"])
    console.table(["data.mix", "rows", "share of rows", "share of tokens with loss", "passes an epoch"], lines)


def _how_turns_are_trained(split_count: int) -> str:
    if not split_count:
        return "Each conversation is one sequence, as the model's own template renders it."
    return (
        f"{split_count:,} conversations are trained turn by turn, each turn in the context that it has when served, "
        "because the template rewrites earlier turns or an image follows them."
    )


def _show_sequences(
    title: str, sequences: Iterable[Encoded], codec: Codec, examples: Sequence[Example] = ()
) -> tuple[int, int]:
    """Print a few sequences and a table of lengths. Return (number of sequences, tokens with loss).

    The second figure weighs a mixture's parts. A classifier has one label a sequence, so there it repeats the first.
    """
    console.say(f"\n== {title}")
    lengths, loss_token_counts = [], []
    cut_count = 0
    for number, sequence in enumerate(sequences):
        if number < ROWS_SHOWN:
            console.say(f"\n-- {sequence.origin}" + "".join(f" (image: {path})" for path in sequence.images))
            console.say(shortened(_rendered(sequence, codec)))
            if examples and sequence.labels is None:  # a prompt alone, so its expected answer is printed after it
                example = examples[sequence.index]
                references = list(example.references)
                console.say(f"-> {example.tool_calls or references or example.label}")
        lengths.append(len(sequence.ids))
        cut_count += sequence.cut
        if sequence.labels is not None and codec.kind != "classifier":
            loss_token_counts.append(int((sequence.labels != IGNORED_LABEL).sum()))
    console.say(f"\n{len(lengths):,} sequences, {cut_count:,} of them cut to fit.")
    show_lengths({"input": lengths, "with loss": loss_token_counts})
    return len(lengths), sum(loss_token_counts) or len(lengths)


def _rendered(sequence: Encoded, codec: Codec) -> str:
    """Return the sequence as text, with brackets around whatever carries loss."""
    decode, ids = codec.tokenizer.decode, sequence.ids.tolist()
    if sequence.labels is None:
        return str(decode(ids))
    labels = sequence.labels.tolist()
    if isinstance(codec, ClassifierCodec):
        names = [f"{label:g}" if codec.regression else codec.classes[label] for label in labels]
        return f"{decode(ids)} -> {marked(', '.join(names))}"
    if not codec.continues_prompt:
        return f"{decode(ids)} -> {marked(decode(labels))}"

    spans = []
    for has_loss, span in itertools.groupby(zip(ids, labels, strict=True), lambda pair: pair[1] != IGNORED_LABEL):
        text = decode([token for token, _ in span])
        spans.append(marked(text) if has_loss else text)
    return "".join(spans)

"""The model as an evaluator sees it. It batches, picks the fastest right path, and backs off on out-of-memory."""

from __future__ import annotations

import functools
import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from genexp.backends import packed, processors
from genexp.backends.batching import Budget, batches, on_device
from genexp.backends.likelihood import Group, plain_likelihoods
from genexp.backends.padding import Batching, PaddingProbe, Task
from genexp.backends.plain_decoding import ALLOW_PADDING, generate_batch
from genexp.backends.sampling import DecodingStrategy, Draw, Sampler
from genexp.backends.stopping import StopConditions
from genexp.codecs.codec import Codec, Inputs
from genexp.core import heartbeat
from genexp.core.errors import GenexpError, describe
from genexp.core.requests import Encoded, Generate, Generation, Likelihood, PredictedClasses
from genexp.core.wrappers import base_of
from genexp.models import architectures
from genexp.models.memory import is_out_of_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

# What an image counts as when sizing a batch.
_IMAGE_TOKENS = 512
# Without a row of logits per token, a batch can hold this many times more tokens.
TOKEN_FACTOR_WITHOUT_LOGITS = 8


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


@dataclass(kw_only=True)
class ModelHandle:
    """Results come back in the order of the requests. No method waits for another rank's results."""

    module: PreTrainedModel
    codec: Codec
    device: torch.device
    budget: Budget
    seed: int
    advance: Callable[[float], None]
    paths: list[str] = field(default_factory=list)
    """Which code path each call took, and why."""
    weights_stay: bool = True
    """False if each layer's weights are gathered anew for every pass."""
    _padding_probes: dict[Task, PaddingProbe] = field(default_factory=dict, init=False)
    """Probes are redone at every evaluation, since a layer that starts at zero can leak padding once it is trained."""
    _between_turns: packed.BetweenTurns | None = field(default=None, init=False)

    @property
    def reproducible(self) -> bool:
        """Whether the data alone must fix the batches, also those that an evaluator makes as it goes."""
        return self.budget.fixed

    @contextmanager
    def keeping_kv_cache(self) -> Iterator[None]:
        """Within this context, a prompt that continues an earlier prompt and its answer computes only what is new."""
        self._between_turns = packed.BetweenTurns()
        try:
            yield
        finally:
            self._between_turns = None

    def generate(self, prompts: Sequence[Encoded], options: Generate) -> list[Generation]:
        if not prompts:
            return []
        for name in ("length_penalty", "early_stopping"):
            if options.num_beams == 1 and getattr(options, name) is not None:
                _warn_once(f"`generate.{name}` has no effect, because `num_beams` is 1.")
        samples = options.num_return_sequences
        draws = [Draw(prompt, sample) for prompt in prompts for sample in range(samples)]
        generation_config = getattr(base_of(self.module), "generation_config", None)
        stopping = StopConditions(self.codec, options, generation_config, prompts[0].chat)
        settings = processors.logits_settings(self.module, options)
        strategy = DecodingStrategy(Sampler(options, self.seed), settings, sorted(stopping.ids))
        unsupported_settings = ", ".join(sorted(settings.keys() - processors.PACKED_SETTINGS))
        obstacle = "beam search" if options.num_beams > 1 else unsupported_settings
        obstacle = obstacle or self._why_not_packed(prompts)
        self.paths.append(f"model.generate ({obstacle})" if obstacle else "packed decoding")

        def run_packed(todo: list[int]) -> Iterator[tuple[int, list[int]]]:
            return packed.generate(
                base_of(self.module),
                self.device,
                self.budget,
                draws,
                todo,
                strategy=strategy,
                stopping=stopping,
                max_new_tokens=options.max_new_tokens,
                weights_stay=self.weights_stay,
                note=self.paths.append,
                between_turns=self._between_turns,
            )

        def run_plain(todo: list[int]) -> Iterator[tuple[int, list[int]]]:
            # Of an encoder-decoder's settings, only the encoder's own read the prompt.
            input_reading_settings = [
                name for name in settings if self.codec.continues_prompt or name.startswith("encoder_")
            ]
            may_pad = ALLOW_PADDING.issuperset(input_reading_settings)
            tokens = TOKEN_FACTOR_WITHOUT_LOGITS * self.budget.tokens // options.num_beams
            unanswered = [draws[position].prompt for position in todo]
            for batch in self._plan("generate", unanswered, tokens, may_pad, options.max_new_tokens):
                rows_in_batch = [draws[todo[index]] for index in batch]
                inputs = self._on_device(self.codec.prompt_inputs([draw.prompt for draw in rows_in_batch]))
                rows = generate_batch(self.module, self.codec, inputs, rows_in_batch, options, strategy, stopping)
                yield from zip((todo[index] for index in batch), rows, strict=True)

        new_tokens = self._run(run_plain if obstacle else run_packed, len(draws), 1 / samples)
        outputs = [stopping.answer(tokens, draw.prompt) for tokens, draw in zip(new_tokens, draws, strict=True)]
        generations = []
        for start in range(0, len(outputs), samples):
            answers, truncated = zip(*outputs[start : start + samples], strict=True)
            generations.append(Generation.of(list(answers), sum(truncated) / samples))
        return generations

    def loglikelihood(self, groups: Sequence[Group]) -> list[list[Likelihood]]:
        """Return the likelihood of each sequence's labelled tokens. A group's common prefix is computed once."""
        obstacle = self._why_not_packed([sequence for group in groups for sequence in group])
        obstacle = obstacle or architectures.why_not_tiled(self.module) or ""
        self.paths.append(f"model.forward ({obstacle})" if obstacle else "packed scoring")

        def run_packed(todo: list[int]) -> Iterator[tuple[int, list[Likelihood]]]:
            return packed.loglikelihoods(base_of(self.module), self.device, self.budget, groups, todo)

        def forward(batch: Sequence[Encoded]) -> tuple[torch.Tensor, torch.Tensor]:
            inputs, labels = self.codec.scoring_inputs(batch)
            return self.module(**self._on_device(inputs), use_cache=False).logits, labels

        def plan(sequences: Sequence[Encoded]) -> Iterator[list[int]]:
            return self._plan("score", sequences, self.budget.tokens)

        def run_plain(todo: list[int]) -> Iterator[tuple[int, list[Likelihood]]]:
            return plain_likelihoods(forward, plan, self.budget, groups, todo)

        return self._run(run_plain if obstacle else run_packed, len(groups))

    def classify(self, texts: Sequence[Encoded]) -> list[list[Any]]:
        """Return a list for each text: its likeliest class, all classes above 50% if multi-label, or a regression
        score.
        """
        self.paths.append("model.forward")

        def run_plain(todo: list[int]) -> Iterator[tuple[int, list[Any]]]:
            for batch in self._plan("classify", [texts[index] for index in todo], 2 * self.budget.tokens):
                rows_in_batch = [texts[todo[index]] for index in batch]
                logits = self.module(**self._on_device(self.codec.prompt_inputs(rows_in_batch))).logits.cpu()
                for index, text, row_logits in zip(batch, rows_in_batch, logits, strict=True):
                    yield todo[index], self._prediction(row_logits, text)

        return self._run(run_plain, len(texts))

    def _prediction(self, logits: torch.Tensor, text: Encoded) -> list[Any]:
        codec: Any = self.codec
        if logits.isnan().any():
            raise GenexpError(f"{text.origin}: the model's output is NaN")
        if codec.regression:
            return logits.tolist()
        class_ids = (logits > 0).nonzero()[:, 0].tolist() if codec.multi_label else [int(logits.argmax())]
        probabilities = logits.float().sigmoid() if codec.multi_label else logits.float().softmax(dim=-1)
        chosen = [codec.classes[class_id] for class_id in class_ids]
        return PredictedClasses.of(chosen, codec.classes, probabilities.numpy())

    def _why_not_packed(self, sequences: Sequence[Encoded]) -> str:
        """Return why these sequences can't take the packed path, or an empty string if they can."""
        if any(sequence.image for sequence in sequences):
            return "images"
        obstacle = architectures.why_not_packed(self.module)
        if obstacle == architectures.UNPROVEN:
            return "" if self._runs_packed else f"{self.codec.config.model_type} has no packed path"
        return obstacle or ""

    @functools.cached_property
    def _runs_packed(self) -> bool:
        with torch.autocast(self.device.type, enabled=False):
            return packed.matches_own_forward(base_of(self.module), self.device)

    def _batching(self, task: Task, request: Encoded, width: int) -> Batching:
        """Return which rows may share a batch of up to `width` tokens, and name any limit in the log."""
        if self.budget.rows == 1 and not self._is_stock:  # Spare a user's own code the probe's made-up rows.
            return Batching.ONE_ROW
        if task not in self._padding_probes:
            self._padding_probes[task] = PaddingProbe(self.module, self.codec, self.device, task, request)
        batching = self._padding_probes[task].batching(width)
        if batching is not Batching.PADDED and batching.value not in self.paths:
            self.paths.append(batching.value)
        return batching

    @property
    def _is_stock(self) -> bool:
        return not architectures.why_not_stock(self.module)

    def _refuse_if_unusable(self, error: Exception) -> None:
        """Replace `error` by a clear message if an uncustomised model failed on the probe's rows too.

        A customised model's error is left alone, since its author needs the traceback.
        """
        fails_alone = any(probe.fails_alone for probe in self._padding_probes.values())
        if fails_alone and self._is_stock and not isinstance(error, GenexpError):
            raise GenexpError(
                f"this {self.codec.config.model_type} model can't be evaluated: transformers fails to run it on a "
                f"single row of tokens. {describe(error)}"
            ) from error

    def _run(self, work: Callable[[list[int]], Any], count: int, weight: float = 1) -> list[Any]:
        """Collect `work`'s (position, result) pairs, redoing only the unfinished ones after running out of memory."""
        results: dict[int, Any] = {}
        while todo := [position for position in range(count) if position not in results]:
            try:
                # The weights already have the right type, and autocast would make the paths round differently.
                with torch.autocast(self.device.type, enabled=False), closing(work(todo)) as finished:
                    for position, result in finished:
                        results[position] = result
                        self.advance(weight)
                        heartbeat.beat()
            except Exception as error:
                if not is_out_of_memory(error):
                    self._refuse_if_unusable(error)
                    raise
                if not self.budget.back_off():
                    raise GenexpError(
                        "out of memory while evaluating. Use `batch_size: auto`, `fsdp.eval_weights=sharded`, "
                        f"or shorter sequences; with `reproducible`, a smaller `batch_size`. ({error})"
                    ) from error
            else:
                break
            if self._between_turns:  # The kept cache takes memory, and may still hold the pages of unfinished rows.
                self._between_turns.prefixes = None
            gc.collect()
            torch.cuda.empty_cache()
        return [results[position] for position in range(count)]

    def _plan(
        self, task: Task, sequences: Sequence[Encoded], tokens: int, may_pad: bool = True, growth: int = 0
    ) -> Iterator[list[int]]:
        """Split `sequences` into batches of about `tokens` tokens, and yield their indices.

        Every sequence is counted with the `growth` tokens that generation may add to it.
        """
        if not sequences:
            return iter(())

        def length(position: int) -> int:
            sequence = sequences[position]
            target = 0 if self.codec.continues_prompt or sequence.labels is None else len(sequence.labels)
            return len(sequence.ids) + target + growth + _IMAGE_TOKENS * len(sequence.images)

        # A row that takes over half of a batch's tokens has no other row beside it.
        width = min(max(map(length, range(len(sequences)))), tokens // 2) if self.budget.rows > 1 else 1
        batching = self._batching(task, sequences[0], width)
        pads = may_pad and batching is Batching.PADDED

        def group(position: int) -> Hashable:
            row = sequences[position]
            target_length = 0 if row.labels is None or self.codec.continues_prompt else len(row.labels)
            return row.image is None, pads or (len(row.ids), target_length)

        rows = 1 if batching is Batching.ONE_ROW else self.budget.rows
        return batches(range(len(sequences)), length, rows, tokens, group)

    def _on_device(self, inputs: Inputs) -> Inputs:
        return on_device(inputs, self.module, self.device)

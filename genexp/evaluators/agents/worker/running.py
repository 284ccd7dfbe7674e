"""Running a rank's episodes with Inspect's `eval`. Turns go to the rank as they arise, and outcomes as they end."""

import asyncio
import copy
import json
from collections.abc import Callable, Collection
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import inspect_ai
from inspect_ai import hooks
from inspect_ai.log import EvalError, EvalSample
from inspect_ai.model import ChatMessage, GenerateConfig, ModelInfo, ModelOutput, get_model_info, set_model_info
from inspect_ai.tool import ToolChoice, ToolInfo
from inspect_ai.util import EarlyStop

from genexp.core.errors import GenexpError
from genexp.evaluators.agents import protocol
from genexp.evaluators.agents.protocol import Episode, Outcome, Reply, Started, Turn
from genexp.evaluators.agents.worker import conversion, logs, metrics, provider, randomness
from genexp.evaluators.agents.worker.clock import Clock, Progress, current_episode
from genexp.evaluators.agents.worker.loading import Loaded, eval_options


class EpisodeRunner:
    current: "EpisodeRunner | None" = None

    def __init__(
        self, loaded: Loaded, request: protocol.RunEpisodes, send: Callable[[Any], None], folder: Path
    ) -> None:
        self._loaded, self._request, self._send, self._folder = loaded, request, send, folder
        self._clock = Clock(request.timeout, send, self._time_out)
        self._replies: dict[tuple[Episode, int], Future[Reply]] = {}

    def run(self) -> None:
        loaded = self._loaded
        if loaded.description.checksum != self._request.checksum:
            raise GenexpError(f"{self._request.source.task} has other samples each time it loads. Give it a seed.")
        ids = {episode.id for episode in self._request.episodes}
        task = copy.copy(loaded.task)
        task.dataset = task.dataset.filter(lambda sample: sample.id in ids)
        task.early_stopping = _OnlyThese(set(self._request.episodes))
        set_model_info(provider.NAME, ModelInfo(context_length=self._request.context_length))  # Compaction needs it.
        get_model_info(provider.NAME)  # The first call takes a second, which mustn't count against a sample.
        EpisodeRunner.current, provider.RankAPI.ask_rank = self, self._ask_rank
        try:
            with self._clock.ticking():
                logs_of_tasks = inspect_ai.eval(
                    task,
                    loaded.model,
                    model_roles=loaded.roles,
                    fail_on_error=False,
                    max_samples=loaded.description.concurrency,
                    log_header_only=True,
                    score_display=False,
                    log_buffer=len(self._request.episodes),
                    **eval_options(self._folder),
                )
        finally:
            EpisodeRunner.current = None
        # A metric may fail on one rank's share and still work on all samples. Then every episode has ended.
        for log in logs_of_tasks:
            if log.error and not self._clock.has_started:
                raise GenexpError(f"{self._request.source.task}: {log.error.message}")

    def deliver(self, replies: list[Reply]) -> None:
        """The channel's own thread calls this."""
        for reply in replies:
            with suppress(KeyError, InvalidStateError):  # One of the task's limits has ended the episode meanwhile.
                self._replies.pop((reply.episode, reply.number)).set_result(reply)

    def started(self, episode: Episode) -> None:
        self._clock.start(episode)
        randomness.seed_episode(episode)
        self._send(Started(episode))

    def progress(self) -> Progress | None:
        """Return the episode whose code is running."""
        episode = current_episode()
        return self._clock.running.get(episode) if episode else None

    def ended(self, sample: EvalSample) -> None:
        progress = self._clock.running.pop(Episode(sample.id, sample.epoch), None)
        self._send(self._outcome(sample, progress))

    async def check_model(self, name: str) -> None:
        progress = self.progress()
        is_scoring = bool(progress and progress.is_scoring)
        if problem := provider.why_not_allowed(name, self._request.source.model_roles, is_scoring):
            await self._refuse(problem)

    async def _ask_rank(
        self, messages: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        progress = self.progress()
        try:
            if progress is None:
                raise GenexpError("the task asks the model outside any sample")
            if tool_choice not in ("auto", "none"):
                raise GenexpError("the task's `tool_choice` forces a call, which genexp can't do. Use auto or none.")
            turn = Turn(
                progress.episode,
                progress.turns,
                [conversion.message_for_template(message, with_images=True) for message in messages],
                conversion.saved_images(messages, self._folder),
                [conversion.tool_schema(tool) for tool in tools],
                conversion.decoding_of(config),
            )
        except GenexpError as error:
            await self._refuse(str(error))
        future = self._replies[turn.episode, turn.number] = Future()
        progress.turns += 1
        progress.open_turns += 1
        self._send(turn)
        try:
            reply = await asyncio.wrap_future(future)
        finally:
            progress.open_turns -= 1
            progress.busy_seconds = 0
        if reply.error:
            raise RuntimeError(reply.error)
        output = conversion.output_of(reply, provider.NAME, 1 if config.parallel_tool_calls is False else None)
        if not progress.is_scoring:
            progress.messages = [*messages, output.message]
            progress.was_cut_off |= reply.stop_reason != "stop"
        return output

    async def _refuse(self, problem: str) -> NoReturn:
        """Stop the evaluation, and go no further. An exception would cost only this sample, or be caught by it."""
        self._send(GenexpError(f"{self._request.source.task}: {problem}"))
        while True:
            await asyncio.Event().wait()

    def _time_out(self, progress: Progress) -> None:
        """Report the episode with what is known of it. Inspect's fuller record follows, if it can be interrupted."""
        given = progress.sample.sample
        sample = EvalSample(
            **progress.episode._asdict(), input=given.input, target=given.target, messages=progress.messages
        )
        self._send(self._outcome(sample, progress))

    def _outcome(self, sample: EvalSample, progress: Progress | None) -> Outcome:
        if progress and progress.has_timed_out:
            culprit = "a scorer" if progress.is_scoring else "a tool or a solver"
            message = f"{culprit} took more than {self._request.timeout:g} seconds, which is the evaluator's `timeout`"
            error = EvalError(message=message, traceback=message, traceback_ansi=message)
            sample = sample.model_copy(update={"error": error, "scores": {}})
        scores = sample.scores or {}
        answers = [message for message in sample.messages if message.role == "assistant"]
        columns = {
            "prediction": sample.output.completion or (answers[-1].text if answers else None),
            "transcript": conversion.transcript_of(sample.messages),
            "scores": {name: score.model_dump(exclude_defaults=True) for name, score in scores.items()},
            "metadata": sample.metadata,
            "limited": int(sample.limit is not None),
            "truncated": int(bool(progress and progress.was_cut_off)),
            **metrics.main_score(scores, self._loaded.description.metrics),
        }
        if columns.get("reason") == columns["prediction"]:  # Inspect's plain scorers explain with the answer itself.
            columns.pop("reason", None)
        if sample.limit:
            columns["limit"] = sample.limit.type
        if sample.error:
            columns["error"] = sample.error.message
        return Outcome(
            Episode(sample.id, sample.epoch), json.loads(conversion.saved_json(columns)), logs.record_of(sample)
        )


class _OnlyThese:
    """Inspect's way to skip an episode is an `EarlyStopping`. Another rank may have a sample's other epochs."""

    def __init__(self, episodes: Collection[Episode]) -> None:
        self._episodes = episodes

    async def start_task(self, *_: Any, **__: Any) -> str:
        return "genexp"

    async def schedule_sample(self, id: str | int, epoch: int) -> EarlyStop | None:
        return None if Episode(id, epoch) in self._episodes else EarlyStop(id=id, epoch=epoch)

    async def complete_sample(self, *_: Any, **__: Any) -> None:
        pass

    async def complete_task(self) -> dict[str, Any]:
        return {}


@hooks.hooks(name="genexp", description="Reports each sample's progress to the rank.")
class _Hooks(hooks.Hooks):
    def enabled(self) -> bool:
        return EpisodeRunner.current is not None

    async def on_sample_attempt_start(self, data: hooks.SampleAttemptStart) -> None:
        if EpisodeRunner.current:
            EpisodeRunner.current.started(Episode(data.summary.id, data.summary.epoch))

    async def on_sample_scoring(self, data: hooks.SampleScoring) -> None:
        if EpisodeRunner.current and (progress := EpisodeRunner.current.progress()):
            progress.is_scoring, progress.busy_seconds = True, 0

    async def on_before_model_generate(self, data: hooks.BeforeModelGenerate) -> None:
        if EpisodeRunner.current:
            await EpisodeRunner.current.check_model(data.model_name)

    async def on_sample_end(self, data: hooks.SampleEnd) -> None:
        if EpisodeRunner.current:
            EpisodeRunner.current.ended(data.sample)

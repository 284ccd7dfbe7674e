"""Running a rank's episodes: collecting their turns into batches, and carrying on if the worker is lost.

The model is called on the rank's main thread alone, so FSDP and the watchdog see an ordinary evaluator.
"""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from genexp.core import heartbeat
from genexp.evaluators.agents import process
from genexp.evaluators.agents.protocol import Describe, Episode, Outcome, Reply, RunEpisodes, Started, Turn

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_LEAST_PATIENCE_SECONDS = 0.5
# With `reproducible`, only an episode that hasn't started is not waited for. It may need a sandbox that another holds.
_PATIENCE_IF_REPRODUCIBLE = 10
# A busy machine may keep a healthy worker silent for this much longer than a tool may take.
_SILENCE_MARGIN_SECONDS = 60
_MOST_FRUITLESS_RESTARTS = 40


@dataclass
class Episodes:
    answer: Callable[[Sequence[Turn]], list[Reply]]
    advance: Callable[[float], None]
    concurrency: int
    reproducible: bool
    """Whether a batch waits for every tool, so that no tool's speed decides which turns are computed together."""
    _outcomes: dict[Episode, Outcome] = field(default_factory=dict)

    def run(self, request: RunEpisodes) -> list[Outcome]:
        """Return an outcome for each episode. If a tool takes the worker down, halving the episodes finds its own."""
        waiting = deque([request.episodes])
        fruitless_restarts = 0
        while waiting:
            episodes = waiting.popleft()
            problem = self._attempt(request._replace(episodes=episodes))
            unfinished = [episode for episode in episodes if episode not in self._outcomes]
            if not unfinished:
                continue
            log.warning("%s: %s. Unfinished samples: %d.", request.source.task, problem, len(unfinished))
            if len(unfinished) < len(episodes):
                waiting.append(unfinished)
            elif len(episodes) > 1 and fruitless_restarts < _MOST_FRUITLESS_RESTARTS:
                fruitless_restarts += 1
                waiting += [episodes[: len(episodes) // 2], episodes[len(episodes) // 2 :]]
            else:
                self._outcomes |= {episode: Outcome(episode, {"error": problem}) for episode in episodes}
        return [self._outcomes[episode] for episode in request.episodes]

    def _attempt(self, request: RunEpisodes) -> str:
        """Run the episodes in one worker. Return why some may be unfinished."""
        process.ask(Describe(request.source))  # A new worker has to load the task first, which may take any time.
        worker = process.worker()
        try:
            worker.send((request, dict(os.environ)))
            self._serve(worker, request)
        except process.WorkerLost as error:
            worker.stop()
            return str(error)
        except BaseException:
            worker.stop()
            raise
        return "Inspect ended without finishing the sample"

    def _serve(self, worker: process.Worker, request: RunEpisodes) -> None:
        unfinished, running = set(request.episodes), set[Episode]()
        pending: list[Turn] = []
        patience = _LEAST_PATIENCE_SECONDS
        last_message = last_news = time.monotonic()
        while True:
            message = worker.receive(_POLL_SECONDS)
            heartbeat.beat()  # The worker times the tools, and its own silence is timed below.
            now = time.monotonic()
            if message == "finished":
                return
            if message == "stuck":
                raise process.WorkerLost("a sample that timed out could not be interrupted")
            if isinstance(message, Started):
                running.add(message.episode)
            elif isinstance(message, Turn):
                pending.append(message)
            elif isinstance(message, Outcome):
                self.advance(message.episode in unfinished)
                self._outcomes[message.episode] = message
                unfinished.discard(message.episode)
                running.discard(message.episode)
            if message is not None:
                last_message = now
                last_news = last_news if message == "alive" else now
                continue

            if now - last_message > request.timeout + _SILENCE_MARGIN_SECONDS:
                raise process.WorkerLost("the process that runs Inspect stopped answering")
            pending = [turn for turn in pending if turn.episode in unfinished]
            asking = {turn.episode for turn in pending}
            is_full = len(asking) >= min(len(unfinished), self.concurrency)
            if self.reproducible:
                may_go_without = running <= asking and now - last_news > _PATIENCE_IF_REPRODUCIBLE
            else:
                may_go_without = now - last_news > patience
            if pending and (is_full or may_go_without):
                worker.send(self.answer(pending))
                pending = []
                last_message = last_news = time.monotonic()
                # A turn that misses a batch needs another. So the slower the batches, the longer a tool is waited for.
                patience = max(_LEAST_PATIENCE_SECONDS, (last_news - now) / 4)


@contextmanager
def own_progress(model: Any) -> Iterator[Callable[[float], None]]:
    """Take over the model's progress bar, which would count each turn as a finished row."""
    if not hasattr(model, "advance"):
        yield lambda _: None
        return
    advance, model.advance = model.advance, lambda _: None
    try:
        yield advance
    finally:
        model.advance = advance

"""Answering an evaluator's requests from a server, several at a time. A request that fails costs only its own row."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar

from genexp.backends.client import Refused, Route, Unclear, Unreachable
from genexp.backends.concurrency import own_share, own_turn
from genexp.backends.reply_cache import ReplyCache, digest
from genexp.backends.server import bodies
from genexp.backends.server.codec import ServerCodec
from genexp.backends.server.connection import Connection
from genexp.backends.server.replies import read_answer, read_likelihood
from genexp.backends.server_settings import ServerSettings
from genexp.codecs.messages import MessageRequest
from genexp.core import heartbeat, secrets
from genexp.core.errors import GenexpError
from genexp.core.requests import Answer, Encoded, FailedGeneration, Generate, Generation, Likelihood
from genexp.data.cache import cache_folder

T = TypeVar("T")
Failure = Refused | Unclear | Unreachable

_SEED_LIMIT = 2**31


def replies_folder(cache_id: str) -> Path:
    return cache_folder("replies") / digest(cache_id)[:32]


def forget_replies(cache_id: str) -> None:
    shutil.rmtree(replies_folder(cache_id), ignore_errors=True)


class ServerBackend:
    """Make the tasks with `codec`, which checks them against the server. Nothing is sent before that."""

    reproducible = False

    def __init__(self, settings: ServerSettings, seed: int = 0, cache_id: str | None = None) -> None:
        """Replies are cached under `cache_id`, which must change whenever the weights do. None is for no cache."""
        self.connection = Connection(settings)
        self.client = self.connection.client
        self.codec = ServerCodec(self.connection)
        self.seed = seed
        self.cache_id = cache_id

    @contextmanager
    def serve(
        self, name: str, batch_size: int | Literal["auto"], advance: Callable[[float], None]
    ) -> Iterator["ServerModel"]:
        threads = own_share(self.client.concurrency)
        if batch_size != "auto":
            threads = min(threads, batch_size)
        with own_turn(self.client):
            yield ServerModel(self, threads, advance)

    def forget_replies(self) -> None:
        if self.cache_id:
            forget_replies(self.cache_id)


class ServerModel:
    def __init__(self, backend: ServerBackend, threads: int, advance: Callable[[float], None]) -> None:
        self._connection, self._codec, self._seed = backend.connection, backend.codec, backend.seed
        self._cache = ReplyCache(replies_folder(backend.cache_id)) if backend.cache_id else None
        self._threads, self.advance = threads, advance
        settings = self._connection.settings
        self.paths = [secrets.scrub(f"{settings.name} on the server at {settings.base_url}")]
        self.failures: dict[int, str] = {}
        """Why a request got no answer, by the index of its example."""

    def generate(self, prompts: Sequence[Any], options: Generate) -> list[Generation]:
        """Each sample is a request of its own, since many servers ignore `n`."""
        for prompt in prompts:
            if not isinstance(prompt, MessageRequest):
                raise GenexpError("only a `GenerationEvaluator` can generate from a server")
            self._codec.check_on_this_rank(prompt, options)
        count = options.num_return_sequences
        samples_by_prompt = self._side_by_side(
            [count] * len(prompts), lambda position, sample: self._answer(prompts[position], sample, options)
        )
        generations: list[Generation] = []
        for prompt, samples in zip(prompts, samples_by_prompt, strict=True):
            if isinstance(samples, GenexpError):
                self.failures.setdefault(prompt.index, str(samples))
                generations.append(FailedGeneration.because(str(samples), count))
            else:
                answers, were_cut_off = zip(*samples, strict=True)
                generations.append(Generation.of(answers, sum(were_cut_off) / count))
        return generations

    def loglikelihood(self, groups: Sequence[Sequence[Encoded]]) -> list[list[Likelihood]]:
        self._connection.open("text")
        outcomes = self._side_by_side(
            [len(group) for group in groups], lambda position, member: self._likelihood(groups[position][member])
        )
        likelihoods = []
        for group, outcome in zip(groups, outcomes, strict=True):
            if isinstance(outcome, GenexpError):
                self.failures.setdefault(group[0].index, str(outcome))
                outcome = [Likelihood(math.nan, tokens=0, correct=0)] * len(group)
            likelihoods.append(outcome)
        return likelihoods

    def classify(self, texts: Sequence[Any]) -> NoReturn:
        raise GenexpError("a server can't stand in for a classifier")

    def _answer(self, prompt: MessageRequest, sample: int, options: Generate) -> tuple[Answer, bool]:
        route = bodies.route_of(prompt)
        draw = [self._seed, prompt.index, sample]
        decoding = self._codec.decoding_fields(options, route, seed=int(digest(draw), 16) % _SEED_LIMIT)
        body = self._connection.body(route, bodies.prompt_fields(prompt) | decoding)
        # `request` may have taken the seed out of the body, and two draws must not share a reply even then.
        is_greedy = body.get("temperature") == 0
        key = [body, self._seed if is_greedy else draw]
        return self._ask(route, body, key, lambda choice: read_answer(choice, prompt.tools, options))

    def _likelihood(self, sequence: Encoded) -> Likelihood:
        labels = [] if sequence.labels is None else sequence.labels.tolist()
        body = self._codec.likelihood_body(sequence.ids.tolist())

        def ask() -> Likelihood:
            return read_likelihood(self._connection.ask("text", body), labels)

        if self._cache is None:
            return ask()
        # Only the sums are kept, since the reply has a line for every token of the prompt.
        return Likelihood(*self._cache.reply([body, labels], ask, lambda sums: isinstance(sums, list | tuple)))

    def _ask(self, route: Route, body: dict[str, Any], key: Any, read: Callable[[Any], T]) -> T:
        """Return what `read` makes of the reply. One that it refuses is not cached."""

        def ask() -> dict[str, Any]:
            choice = self._connection.ask(route, body)
            read(choice)
            return choice

        return read(self._cache.reply(key, ask, lambda choice: isinstance(choice, dict)) if self._cache else ask())

    def _side_by_side(self, sizes: Sequence[int], work: Callable[[int, int], T]) -> list[list[T] | Failure]:
        """Call `work(group, member)` for groups of these sizes. Return each group's results, or its first failure."""
        results: list[list[Any]] = [[None] * size for size in sizes]
        failures: dict[int, Failure] = {}
        waiting = ((group, member) for group, size in enumerate(sizes) for member in range(size))
        running: dict[Future[T], tuple[int, int]] = {}
        pool = ThreadPoolExecutor(self._threads)
        try:
            while True:
                while len(running) < self._threads and (place := next(waiting, None)):
                    if place[0] in failures:  # The rest of a failed row would be paid for in vain.
                        self.advance(1 / sizes[place[0]])
                    else:
                        running[pool.submit(work, *place)] = place
                if not running:
                    return [failures.get(group, members) for group, members in enumerate(results)]
                done, _ = wait(running, timeout=1, return_when=FIRST_COMPLETED)
                heartbeat.beat()  # Each request has a deadline, so a long wait is no hang.
                for future in done:
                    group, member = running.pop(future)
                    try:
                        results[group][member] = future.result()
                    except (Refused, Unclear, Unreachable) as error:
                        failures.setdefault(group, error)
                    self.advance(1 / sizes[group])
        finally:
            pool.shutdown(wait=False)  # After Ctrl-C, nobody should wait for the open requests.

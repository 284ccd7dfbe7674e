"""The worker's main loop. It answers one request after another, and ends when its rank is gone."""

import contextvars
import os
import queue
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any, NoReturn

from genexp.core import secrets
from genexp.core.errors import GenexpError, describe
from genexp.evaluators.agents import protocol

_SECONDS_TO_CLEAN_UP = 10


def main() -> None:
    descriptor, scratch = int(sys.argv[1]), Path(sys.argv[2])
    os.set_inheritable(descriptor, False)  # A tool's subprocess would keep the connection open after a crash.
    # A scheduler sends these to every process of a job, and the rank decides when to stop. Tools' subprocesses would
    # inherit SIG_IGN, but not a handler.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        _RequestLoop(descriptor, scratch).serve()
    except KeyboardInterrupt:
        pass
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    _exit(scratch)


class _RequestLoop:
    def __init__(self, descriptor: int, scratch: Path) -> None:
        self._scratch = scratch
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._tasks: dict[str, Any] = {}
        self._runner: Any = None
        self._is_busy = True
        self._channel = protocol.Channel(descriptor, self._on_message)

    def serve(self) -> None:
        from genexp.evaluators.agents.worker import randomness, upstream

        upstream.keep_files_in(self._scratch)
        randomness.give_each_episode_a_generator()
        while True:
            self._is_busy = False
            message = self._requests.get()
            self._is_busy = True
            if message is None:
                return
            request, environment = message
            with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
                _enter(request.source, environment, folder)
                upstream.init_dotenv()
                try:
                    # Inspect keeps a task's models in context variables, which the next task must not find.
                    result = contextvars.Context().run(self._answer, request, Path(folder))
                except GenexpError as error:
                    result = error
                except Exception as error:
                    result = GenexpError(secrets.scrub(f"{request.source.task}: {describe(error)}"))
            self._channel.send(result)

    def _answer(self, request: Any, folder: Path) -> Any:
        from genexp.evaluators.agents.worker import loading, logs, metrics

        if request.source.key not in self._tasks:
            self._tasks[request.source.key] = loading.load(request.source, folder)
        loaded = self._tasks[request.source.key]
        if isinstance(request, protocol.Describe):
            return loaded.description
        if isinstance(request, protocol.Summarise):
            return metrics.measure(loaded.task, request.rows, request.resamples)
        if isinstance(request, protocol.WriteLog):
            logs.write_merged(loaded, request.records, request.path)
        else:
            # This registers a hook. Inspect prints a banner for any that it finds when the first task loads.
            from genexp.evaluators.agents.worker import running

            self._runner = running.EpisodeRunner(loaded, request, self._channel.send, folder)
            self._runner.run()
        return "finished"

    def _on_message(self, message: Any) -> None:
        """The channel's own thread calls this."""
        if isinstance(message, list):
            self._runner.deliver(message)
            return
        if message is None:
            threading.Timer(_SECONDS_TO_CLEAN_UP, _exit, [self._scratch]).start()
            if self._is_busy:  # Inspect takes this for Ctrl-C, and removes its sandboxes.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        self._requests.put(message)  # This comes last, or the interrupt could land in the main thread's cleaning up.


def _enter(source: protocol.Source, environment: dict[str, str], folder: str) -> None:
    """Take on the rank's environment, working folder and import path."""
    os.environ.clear()
    os.environ.update(environment)
    # With a lasting cache, `generate(cache=True)` would give an earlier checkpoint's answers.
    os.environ.update(INSPECT_CACHE_DIR=folder, INSPECT_ASYNC_BACKEND="asyncio", INSPECT_DISPLAY="none")
    os.chdir(source.folder)
    sys.path[:] = [*source.import_path, *(entry for entry in sys.path if entry not in source.import_path)]
    secrets.remember({"task_args": source.task_args, "model_roles": source.model_roles})


def _exit(scratch: Path) -> NoReturn:
    """End the whole process group, since a normal exit would wait for a tool's thread, and leave its subprocess."""
    shutil.rmtree(scratch, ignore_errors=True)
    sys.stdout.flush()
    os.killpg(os.getpid(), signal.SIGKILL)
    raise SystemExit

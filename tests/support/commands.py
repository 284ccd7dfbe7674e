"""`python -m genexp` with its real Hydra, supervisor, ranks and signals.

Importing torch and transformers takes a job ten seconds. So unless a test asks for a `cold` start, the command and its
ranks fork from the server that has imported them.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.ranks import fork_server


def command_line(*arguments):
    return [sys.executable, "-m", "genexp", *map(str, arguments)]


def command(*arguments, cwd, status=0, env=None, timeout=400, cold=False):
    """Run it, check its exit status, and return all that it printed."""
    with tempfile.NamedTemporaryFile("r") as output:
        with started(*arguments, cwd=cwd, env=env, cold=cold, output=output.name) as job:
            exit_status = job.wait(timeout)
        printed = output.read()
    assert exit_status == status, printed
    return printed


@contextmanager
def started(*arguments, cwd, env=None, cold=False, output="output"):
    """A job in the background, in its own process group as a shell would start it."""
    with Path(cwd, output).open("w") as stream:
        if cold:
            options = {"cwd": cwd, "env": env, "stdout": stream, "stderr": stream, "start_new_session": True}
            process = psutil.Popen(command_line(*arguments), **options)
        else:
            main_arguments = (list(map(str, arguments)), cwd, dict(env or os.environ), stream.name)
            process = _Forked(fork_server().Process(target=_main, args=main_arguments))
    try:
        yield process
    finally:
        if process.poll() is None:
            process.kill()


class _Forked:
    """As much of Popen as the tests and the supervisor use."""

    def __init__(self, process):
        process.start()
        self.pid, self.kill, self.terminate, self._process = process.pid, process.kill, process.terminate, process

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("genexp", timeout)
        return self.poll()

    def children(self, recursive=False):
        return psutil.Process(self.pid).children(recursive)


def _become(environment):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)


def _main(arguments, cwd, environment, output):
    from genexp.__main__ import main
    from genexp.app import supervisor

    _become(environment)
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    os.chdir(cwd)
    supervisor.start_rank, sys.argv = _fork_rank, ["genexp", *arguments]
    sys.exit(main())


def _fork_rank(message, environment, lock):
    def rank():
        from genexp.app import worker

        _become(environment)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        worker.main(message)

    return _Forked(multiprocessing.get_context("fork").Process(target=rank))

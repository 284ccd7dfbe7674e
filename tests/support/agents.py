"""Running the tasks of inspect_tasks.py on a scripted back end, in this process."""

from contextlib import contextmanager
from pathlib import Path

from genexp.codecs.messages import MessageCodec
from genexp.core.requests import Answer, Generation
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.session import Session
from genexp.evaluation.task_setup import make_tasks

TASKS = Path(__file__).with_name("inspect_tasks.py")


def inspect_task(name, task_args=None, **settings):
    return {"type": "inspect", "task": f"{TASKS}@{name}", "task_args": task_args or {}, **settings}


def calls_then_repeats(request):
    """Call the one tool with the user's text, and then repeat its reply."""
    last = request.messages[-1]
    if last["role"] == "tool" or not request.tools:
        return Answer(last["content"])
    function = request.tools[0]["function"]
    arguments = {next(iter(function["parameters"]["properties"])): last["content"]}
    return Answer("", "I need the tool.", ({"name": function["name"], "arguments": arguments},))


class Scripted:
    """A back end that keeps each batch that it is asked, with its options."""

    def __init__(self, script=calls_then_repeats, reproducible=False):
        self.script, self.reproducible = script, reproducible
        self.batches, self.options, self.paths = [], [], ["scripted"]

    @contextmanager
    def serve(self, name, batch_size, advance):
        yield self

    def generate(self, requests, options):
        self.batches.append(list(requests))
        self.options.append(options)
        return [Generation.of([self.script(request)]) for request in requests]


def tasks_of(config):
    return make_tasks(build_evaluators({"agent": config}), MessageCodec())


def scripted_result(config, backend=None):
    return Session(tasks_of(config), backend or Scripted()).evaluate(step=0).results["agent"]

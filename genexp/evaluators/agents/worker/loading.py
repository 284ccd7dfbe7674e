"""Loading a task, and refusing at once what can't be run as it asks."""

import hashlib
import importlib.util
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import inspect_ai
from inspect_ai import Task
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.log import EvalLog
from inspect_ai.model import ChatMessageUser, GenerateConfig, Model, get_model
from inspect_ai.util import registry_info

from genexp.core.errors import GenexpError, SettingError, describe, unknown
from genexp.evaluators.agents.protocol import UNDER_TEST, Description, Question, Source
from genexp.evaluators.agents.worker import conversion, metrics, provider, randomness, upstream

_MOST_EPISODES_AT_ONCE = 1024


class Loaded(NamedTuple):
    task: Task
    model: Model
    roles: dict[str, Any]
    header: EvalLog
    """The log of the whole task, without samples or results."""
    description: Description


def load(source: Source, folder: Path) -> Loaded:
    config = GenerateConfig(max_connections=_MOST_EPISODES_AT_ONCE)
    model = get_model(provider.NAME, config=config)
    roles: dict[str, Any] = {role: _role_model(role, named, config) for role, named in source.model_roles.items()}
    upstream.init_model_context(model, roles)  # A task may call `get_model` while it is built.
    task = _build_task(source)
    task.model = None
    task.epochs = source.epochs or task.epochs or 1
    task.dataset = _chosen_samples(task.dataset, source.limit)
    _check_can_be_split(task)
    _check_sandboxes(task, source)
    _check_graders(task, source)

    (header,) = inspect_ai.eval(task, model, model_roles=roles, run_samples=False, **eval_options(folder))
    if header.error:
        raise SettingError("task", header.error.message)
    questions = [_question(sample) for sample in task.dataset]
    description = Description(
        name=task.name,
        file=_file_of(task),
        questions=questions,
        checksum=hashlib.sha256(repr([question[:4] for question in questions]).encode()).hexdigest(),
        epochs=task.epochs,
        concurrency=task.max_samples or task.config.max_connections or _MOST_EPISODES_AT_ONCE,
        decoding=conversion.decoding_of(task.config),
        metrics=metrics.expected(task),
    )
    return Loaded(task, model, roles, header, description)


def eval_options(folder: Path) -> dict[str, Any]:
    """Return the arguments of `eval` that keep it quiet, off the network and within the temporary folder."""
    return {"display": "none", "ctl_server": False, "log_dir": str(folder), "log_format": "eval", "log_realtime": False}


def _role_model(role: str, named: str | Mapping[str, Any], config: GenerateConfig) -> Model:
    """Return the model of an entry in `model_roles`. A mapping holds GenerateConfig's keys, and `get_model`'s."""
    arguments: dict[str, Any] = {"model": named} if isinstance(named, str) else dict(named)
    settings = {name: arguments.pop(name) for name in list(arguments) if name in GenerateConfig.model_fields}
    if arguments["model"] == UNDER_TEST:
        arguments["model"] = provider.NAME
        settings.setdefault("max_connections", config.max_connections)
    try:
        return get_model(**arguments, role=role, config=GenerateConfig(**settings), memoize=False)
    except Exception as error:
        raise SettingError(f"model_roles.{role}", describe(error)) from None


def _build_task(source: Source) -> Task:
    try:
        with randomness.building_a_task():
            tasks = upstream.load_tasks([_as_inspect_names_it(source.task)], source.task_args)
    except (Exception, SystemExit) as error:
        raise SettingError("task", f"can't load {source.task}. {describe(error)}") from None
    if not tasks:
        raise SettingError("task", f"Inspect finds no task {source.task!r}. Write file.py@name, or package/name.")
    if len(tasks) > 1:
        names = ", ".join(task.name for task in tasks)
        raise SettingError("task", f"{source.task} has several tasks: {names}. Choose one with @name.")
    # Inspect only warns of an argument that the task doesn't take.
    taken = getattr(tasks[0], upstream.TASK_ALL_PARAMS_ATTR, {}) | upstream.registry_params(tasks[0])
    for name in source.task_args:
        if name not in taken:
            raise SettingError(f"task_args.{name}", unknown("argument", name, taken))
    return tasks[0]


def _as_inspect_names_it(task: str) -> str:
    """Return `package.module@name` with the module's file, and a file with `~` expanded."""
    location, at, name = task.partition("@")
    if location.endswith(".py"):
        return f"{Path(location).expanduser()}{at}{name}"
    if at and all(map(str.isidentifier, location.split("."))) and not Path(location).exists():
        module = importlib.util.find_spec(location)
        if module and module.origin:
            return f"{module.origin}@{name}"
    return task


def _chosen_samples(dataset: Any, limit: int | None) -> MemoryDataset:
    """Return the first samples, numbered as Inspect numbers those that have no id."""
    samples = list(dataset)[:limit]
    for number, sample in enumerate(samples, 1):
        if sample.id is None:
            sample.id = number
    return MemoryDataset(samples, dataset.name, dataset.location, dataset.shuffled)


def _check_can_be_split(task: Task) -> None:
    if task.sample_source is not None:
        raise SettingError("task", "it makes its samples while it runs, so they can't be split over the ranks")
    if task.early_stopping is not None:
        raise SettingError("task", "its `early_stopping` would see only one rank's samples")


def _check_sandboxes(task: Task, source: Source) -> None:
    for sample in task.dataset:
        for owner, sandbox in (("the task", task.sandbox), (f"sample {sample.id}", sample.sandbox)):
            kind = sandbox.type.rpartition("/")[2] if sandbox else None
            if kind == "local" and not source.unsafe_code:
                raise SettingError(
                    "unsafe_code",
                    f"{owner} names the `local` sandbox, which runs what the model writes on this machine, with your "
                    "rights. Set unsafe_code: true to allow that, or give the task a sandbox such as docker.",
                )
    kinds = {sandbox.type for sample in task.dataset if (sandbox := task.sandbox or sample.sandbox)}
    if "docker" in kinds and not shutil.which("docker"):
        raise SettingError("task", "its sandbox is docker, and this machine has no `docker` command")


def _check_graders(task: Task, source: Source) -> None:
    """Check the models of Inspect's own graders. Any other scorer is checked when it asks a model."""
    for scorer in task.scorer or ():
        if not registry_info(scorer).name.startswith("inspect_ai/model_graded"):
            continue
        parameters = upstream.registry_params(scorer)
        role = parameters.get("model_role", "grader")
        if role is not None and not isinstance(role, str):
            continue
        if parameters.get("model") is None and role in source.model_roles:
            continue
        models = parameters.get("model") or (task.model_roles or {}).get(role or "") or provider.NAME
        for model in models if isinstance(models, list) else [models]:
            name = model["model"] if isinstance(model, Mapping) else str(model)
            if problem := provider.why_not_allowed(name, source.model_roles, is_scoring=True):
                raise SettingError("model_roles", problem)


def _question(sample: Sample) -> Question:
    messages = [ChatMessageUser(content=sample.input)] if isinstance(sample.input, str) else sample.input
    targets = [sample.target] if isinstance(sample.target, str) else sample.target
    if sample.id is None or not messages:
        raise GenexpError(f"sample {sample.id} has no input")
    return Question(
        id=sample.id,
        messages=[conversion.message_for_template(message) for message in messages],
        targets=[target for target in targets if target],
        choices=list(sample.choices or ()),
        metadata=conversion.plain(sample.metadata or {}),
    )


def _file_of(task: Task) -> str | None:
    """Inspect names no file for an installed package's task, which is known by its version."""
    file = getattr(task, upstream.TASK_FILE_ATTR, None)
    return str(Path(file).resolve()) if file else None

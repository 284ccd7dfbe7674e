"""The records in a run folder, as types. docs/run-folder.md describes the files."""

from collections.abc import Iterable
from typing import Any, Literal, NotRequired, TypedDict

from genexp.evaluation.metric import Better

Status = Literal["running", "finished", "failed", "interrupted", "pruned"]
Fingerprint = Any
"""A hash of the training data, or an evaluator's hashes of its data by what each covers."""


class Event(dict[str, Any]):
    """A line of metrics.jsonl. Beside `step`, its keys are metrics such as `train/loss` or `eval/dev/accuracy`."""

    @property
    def step(self) -> int:
        return int(self["step"])

    @property
    def weights_step(self) -> int:
        """The step whose weights were scored. For an evaluator with `every: end` that is the selected step."""
        return int(self.get("selected_step", self.step))

    @property
    def evaluation_metrics(self) -> dict[str, float]:
        return {key: value for key, value in self.items() if key.startswith("eval/")}

    @property
    def evaluators(self) -> set[str]:
        return {key.split("/")[1] for key in self.evaluation_metrics}

    def metrics_of(self, evaluator: str) -> dict[str, float]:
        """Return one evaluator's metrics, without `eval/<evaluator>/` before their names."""
        prefix = f"eval/{evaluator}/"
        return {key.removeprefix(prefix): value for key, value in self.items() if key.startswith(prefix)}


def metrics_in(events: Iterable[Event], step: int | None = None) -> dict[str, float]:
    """Return each evaluation metric's last value, or its value for the weights of `step`."""
    metrics: dict[str, float] = {}
    for event in events:
        if step is None or event.weights_step == step:
            metrics |= event.evaluation_metrics
    return metrics


def evaluated_in(events: Iterable[Event]) -> set[tuple[str, int]]:
    """Return (evaluator's name, step) for every evaluation among the events."""
    return {(name, event.step) for event in events for name in event.evaluators}


class DeclaredMetric(TypedDict):
    better: Better | None
    mean_of: str | None


class SelectedMetric(TypedDict):
    metric: str
    """As it is logged: `eval/<evaluator>/<metric>`."""
    better: Better


class Pruning(TypedDict):
    """What the ranks of a sweep's job need to know to prune it."""

    after: int
    sweep_folder: str
    """Relative to the run's folder."""


class Pruned(TypedDict):
    step: int
    reason: str
    """A sentence that names the setting that was ahead, with both scores."""


CodeHashes = dict[str, str | None]
"""A SHA-256 for each of the user's files. None stands for any content."""


class GitState(TypedDict):
    commit: str
    dirty: bool
    """Whether a tracked file differed from the commit, or the user's code had a file that git doesn't track."""
    remote: str | None


class Origin(TypedDict):
    """What one command ran with."""

    git: GitState | None
    packages: dict[str, str]
    hub: dict[str, str | None]
    """The commit of each model by its id, and of each dataset by `datasets/<id>`."""
    code: CodeHashes


class LaterOrigin(Origin):
    command: str


class Provenance(Origin):
    """What the run started with. Only `code` moves on, to the files that the scores on record came from."""

    parent: str | None
    """The folder of the run whose weights this one started from."""
    later: list[LaterOrigin]
    """Each resume, `evaluate` and `rescore`."""


class Parent(TypedDict):
    """The run whose weights a run started from."""

    path: str
    relative_path: str
    """From the child's folder, to find the parent again after both were moved."""
    id: str
    """The parent's `wandb_id`, which a moved run keeps and a run that replaces it doesn't."""
    weights: str
    """The folder in the parent that the weights came from, such as `model`."""
    step: int | None
    digest: str


class ExportedModel(TypedDict):
    """What a child needs to behave as the run's model did, and the files in model/ don't tell."""

    chat_date: str | None
    _target_: str | None
    arguments: dict[str, Any]
    generation_config: dict[str, Any] | None
    """The model's own. That of the export has the options of the run's evaluators too."""


class Served(TypedDict):
    """Where the scores came from that `evaluate --serve` recorded under one name."""

    evaluator: str
    """Its name in the config, such as `dev` for `dev_served`."""
    steps: dict[str, dict[str, Any]]
    """For each step, the server's `command` and the `request` fields that were added, without secrets."""


class Manifest(TypedDict, total=False):
    """run.json. A key is absent until the run has come far enough to know it."""

    format_version: int
    name: str
    overrides: list[str]
    sweep: str | None
    working_folder: str
    wandb_id: str
    slurm_job: str | None
    date: str
    status: Status
    error: str | None
    pruning: Pruning | None
    """None unless the latest attempt was part of a sweep with `prune.after`."""
    pruned: Pruned | None
    exported: bool
    """Whether model/ and merged/ are the run's own, so that genexp may replace them."""
    exported_step: int
    """The step whose weights those hold."""
    exported_model: ExportedModel
    parent: Parent | None
    overlap_gaps: list[str]
    """A sentence for each ancestor whose training data the overlap check couldn't read."""
    overlap_column: str | None
    """Only in a script's run: the column of its training data that the overlap check read, if it found one."""
    checkpoint_steps: list[int]
    """Every step that has had a checkpoint, also if that has been rotated away."""
    provenance: Provenance
    scoring_code: dict[str, CodeHashes]
    """For each evaluator, the user's code that its scores came from."""
    world_size: int
    training_data: dict[str, int]
    """Counts of the training rows."""
    select: SelectedMetric | None
    evaluators: dict[str, dict[str, DeclaredMetric]]
    presentations: dict[str, dict[str, Any]]
    """Each evaluator's `Presentation`."""
    fingerprints: dict[str, Fingerprint]
    """By config key: `data`, or `eval.<name>.data`."""
    configs: dict[str, Any]
    """Only in the record of the `evaluate` command: the configs of the evaluators that it added."""
    served: dict[str, Served]
    """Only in that record too: those of its evaluators whose scores are a server's."""


class Best(TypedDict):
    metric: str
    value: float
    step: int
    metrics: dict[str, float]
    """Every metric at that step."""


class Outcome(TypedDict):
    """What only the code that trained or evaluated can tell of how the run ended."""

    step: int
    sharded: NotRequired[bool]
    stopped_early: NotRequired[bool]
    train_rows: NotRequired[int]
    train_too_long: NotRequired[int]
    train_unknown_tokens: NotRequired[int]


class Results(Outcome):
    """results.json, which is written last."""

    format_version: int
    world_size: int
    metrics: dict[str, float]
    best: Best | None
    versions: NotRequired[dict[str, str]]
    fingerprints: NotRequired[dict[str, Fingerprint]]
    provenance: NotRequired[Provenance]

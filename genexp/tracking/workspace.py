"""A wandb workspace laid out from the metrics that a run's evaluators declare."""

import os
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError, describe
from genexp.runs.folder import runs_in
from genexp.runs.manifest import saved_presentations
from genexp.tracking import console
from genexp.tracking.wandb_mirror import has_credentials

_TRAINING = ("train/loss", "train/learning_rate", "train/grad_norm")
_OF_METHOD = {
    "dpo": ("train/rewards/margins", "train/rewards/accuracies", "train/logps/chosen", "train/logps/rejected"),
    "grpo": ("train/reward", "train/kl", "train/frac_reward_zero_std", "train/completions/mean_length"),
}
_COST = ("train/tokens_per_second", "run/peak_memory_gb", "run/eval_time_share")


def build_workspace(folder: Path, entity: str | None, project: str | None) -> Any:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb_workspaces.reports.v2 as panels
        import wandb_workspaces.workspaces as workspaces
    except ImportError:
        raise GenexpError("this needs wandb-workspaces. Install genexp with its `workspaces` extra.") from None

    def section(name: str, keys: list[str], tables: tuple[str, ...] = ()) -> Any:
        plots = [panels.LinePlot(title=key.partition("/")[2], x="step", y=[key]) for key in keys]
        samples = [panels.WeavePanelSummaryTable(table_name=table) for table in tables]
        return workspaces.Section(name=name, panels=[*plots, *samples], is_open=True)

    # In a sweep, the job with the most evaluators decides the layout.
    run = max(runs_in(folder), key=lambda job: len(job.manifest()["evaluators"]))
    manifest, settings = run.manifest(), run.config().get("wandb", {})
    presentations = saved_presentations(run)
    sections = [section("Selection", [manifest["select"]["metric"]])] if manifest["select"] else []
    for instance, metrics in manifest["evaluators"].items():
        keys = [f"eval/{instance}/{name}" for name, metric in metrics.items() if metric["better"]]
        sample_tables = (f"samples/{instance}",) if presentations[instance].has_answers else ()
        sections.append(section(instance, keys, sample_tables))
    seconds = [f"eval/{instance}/seconds" for instance in manifest["evaluators"]]
    training = [*_OF_METHOD.get(str(run.config().get("trainer", {}).get("method")), ()), *_TRAINING]
    return workspaces.Workspace(
        entity=entity or settings.get("entity") or os.environ.get("WANDB_ENTITY", ""),
        project=project or settings.get("project", "genexp"),
        name=f"genexp {manifest['sweep'] or run.path.resolve().name}",
        sections=[*sections, section("Training", training), section("Cost", [*_COST, *seconds])],
        settings=workspaces.WorkspaceSettings(x_axis="step"),
    )


def print_workspace(workspace: Any) -> None:
    console.say(f"{workspace.name} (project {workspace.project})")
    for section in workspace.sections:
        titles = (getattr(panel, "title", None) or panel.table_name for panel in section.panels)
        console.say(f"  {section.name}: {', '.join(titles)}")


def save_workspace(workspace: Any) -> str:
    if not has_credentials() or not workspace.entity:
        raise GenexpError("saving a workspace needs `wandb login` and --entity. --dry-run shows it without them.")
    try:
        return str(workspace.save().url)
    except Exception as error:
        raise GenexpError(f"wandb didn't save the workspace. {describe(error)}") from None

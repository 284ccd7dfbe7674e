"""Writing results.json, for a run of the command line and for a user's own script alike."""

import math
import platform
from importlib.metadata import version

from genexp.core import files
from genexp.core.version import __version__
from genexp.evaluation.selection import Selection
from genexp.runs.folder import RunFolder
from genexp.runs.manifest import objective_of
from genexp.runs.provenance import note_packages
from genexp.runs.records import Best, Outcome, Results

_LIBRARIES = ("torch", "transformers", "accelerate")


def write_results(run: RunFolder, outcome: Outcome, selection: Selection) -> Results:
    manifest = run.manifest()
    versions = {"genexp": __version__, "python": platform.python_version()}
    results: Results = {
        "format_version": files.FORMAT_VERSION,
        **outcome,
        "world_size": manifest["world_size"],
        "metrics": run.latest_metrics(),
        "best": best_of(run, selection, outcome["step"]),
        "versions": versions | {name: version(name) for name in _LIBRARIES},
        "fingerprints": manifest["fingerprints"],
    }
    if provenance := note_packages(run):
        results["provenance"] = provenance
    files.write_json(run / "results.json", results)
    return results


def selection_of(run: RunFolder) -> Selection:
    """Return the selection as it stands after the run's own events, whether or not the run has finished."""
    return Selection.replay(objective_of(run), run.events())


def best_of(run: RunFolder, selection: Selection, last_step: int) -> Best | None:
    if selection.objective is None:
        return None
    step = last_step if selection.best_step is None else selection.best_step
    value = math.nan if selection.best_value is None else selection.best_value
    return {"metric": selection.objective.key, "value": value, "step": step, "metrics": run.latest_metrics(step)}

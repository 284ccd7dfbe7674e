"""The `runs` command: a table of the runs under a folder, with the settings in which they differ."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.evaluation.base import Table
from genexp.reporting.summary import RunSummary, deciding_metric, summarise
from genexp.runs.folder import RunFolder
from genexp.runs.resume import leaves
from genexp.tracking import console

log = logging.getLogger(__name__)

_LONGEST_SETTING = 60
_MOST_SETTINGS_IN_A_CELL = 8
_SCORE_COLUMNS = ("step", "metric", "value", "selected step")
# These say what a run is, so they are shown whenever runs differ in them, and before any other key.
_MAIN_KEYS = ("mode", "trainer.method", "model.name", "parent", "data.path")
# In a script's TrainingArguments, these only repeat where the run is.
_PLACE_KEYS = ("trainer.output_dir", "trainer.logging_dir", "trainer.run_name")


def list_runs(folder: Path, whole_cells: bool = False) -> Table:
    """With `whole_cells`, every setting has a column and nothing is cut. Otherwise the table fits the console."""
    statuses: dict[str, str] = {}
    score_cells: dict[str, list[Any]] = {}
    configs: dict[str, dict[str, Any]] = {}
    for path in sorted(folder.rglob("run.json"), key=_numeric_order):
        run, name = RunFolder(path.parent), str(path.parent)
        try:
            if run.is_genexps():
                summary = summarise(run)
                configs[name] = _settings_of(summary)
                key, _ = deciding_metric([summary]) or ("", None)
                statuses[name] = summary.status
                score_cells[name] = [
                    summary.step,
                    key.removeprefix("eval/"),
                    summary.selected.get(key),
                    summary.best_step,
                ]
        except GenexpError as error:
            log.warning("%s", error)
            statuses[name] = "damaged"
            score_cells[name] = [None] * len(_SCORE_COLUMNS)
    if not statuses:
        raise GenexpError(f"there is no run under {folder}")

    differing = _differing_keys(list(configs.values()))
    rows = []
    for name, status in statuses.items():
        settings = [_shown(configs.get(name, {}).get(key), whole_cells) for key in differing]
        rows.append([name, status, *settings, *score_cells[name]])
    table = Table(["run", "status", *differing, *_SCORE_COLUMNS], rows)
    return table if whole_cells or _width(table) <= console.width() else _with_settings_in_one_column(table, differing)


def _settings_of(summary: RunSummary) -> dict[str, Any]:
    settings = dict(_settings(summary.run.config()))
    if settings.setdefault("mode", "train") == "train":
        settings.setdefault("trainer.method", "sft")
    if (parent := summary.manifest.get("parent")) and summary.is_of_a_script:
        settings["parent"] = Path(parent["path"]).name
    return {key: value for key, value in settings.items() if not (summary.is_of_a_script and key in _PLACE_KEYS)}


def _width(table: Table) -> int:
    columns = zip(table.columns, *table.rows, strict=True)
    return sum(3 + max(len(console.number(cell)) for cell in column) for column in columns)


def _with_settings_in_one_column(table: Table, keys: list[str]) -> Table:
    """Return the table with a line `key=value` for each of a run's settings, in place of a column for each."""
    if len(keys) < 2:
        return table
    rows = []
    for name, status, *cells in table.rows:
        lines = [f"{key}={value}" for key, value in zip(keys, cells, strict=False) if value is not None]
        if len(lines) > _MOST_SETTINGS_IN_A_CELL:
            lines[_MOST_SETTINGS_IN_A_CELL:] = [f"and {len(lines) - _MOST_SETTINGS_IN_A_CELL} more: see --csv"]
        rows.append([name, status, "\n".join(lines), *cells[len(keys) :]])
    return Table(["run", "status", "settings", *_SCORE_COLUMNS], rows)


def _numeric_order(path: Path) -> list[str]:
    """Return a sort key that puts a sweep's job 2 before its job 10."""
    return [part.zfill(9) for part in path.parts]


def _differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    """A script saves all its Trainer's fields and little else. So a key that it lacks, or alone has, tells nothing."""
    keys = dict.fromkeys([*_MAIN_KEYS, *(key for config in configs for key in config)])
    of_command_line = [config for config in configs if config["mode"] != "script"]
    of_scripts = [config for config in configs if config["mode"] == "script"]
    differing = []
    for key in keys:
        compared = configs if key in _MAIN_KEYS else [config for config in of_scripts if key in config]
        if any(key in config for config in of_command_line):
            compared = compared + of_command_line
        if len({json.dumps(config.get(key), default=str) for config in compared}) > 1:
            differing.append(key)
    return differing


def _settings(values: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (dotted key, value) for every setting. Sections in a list are numbered, as in `data.mix.0.path`."""
    for key, value in leaves(values, parent):
        if isinstance(value, list) and any(isinstance(item, Mapping) for item in value) and not key.endswith(".rows"):
            yield from _settings({str(position): item for position, item in enumerate(value)}, f"{key}.")
        else:
            yield key, value


def _shown(value: Any, whole: bool) -> str | None:
    text = value if isinstance(value, str) or value is None else json.dumps(value, ensure_ascii=False, default=str)
    half = _LONGEST_SETTING // 2
    return f"{text[:half]}[...]{text[-half:]}" if text and len(text) > _LONGEST_SETTING and not whole else text

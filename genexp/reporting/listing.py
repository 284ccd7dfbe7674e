"""The `runs` command: a table of the runs under a folder, with the settings in which they differ."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from genexp.core.errors import GenexpError
from genexp.evaluation.base import Table
from genexp.reporting.summary import deciding_metric, summarise
from genexp.runs.folder import RunFolder
from genexp.runs.resume import leaves

log = logging.getLogger(__name__)

_LONGEST_SETTING = 60
_SCORE_COLUMNS = ("step", "metric", "value", "selected step")


def list_runs(folder: Path, whole_cells: bool = False) -> Table:
    statuses: dict[str, str] = {}
    score_cells: dict[str, list[Any]] = {}
    configs: dict[str, dict[str, Any]] = {}
    for path in sorted(folder.rglob("run.json"), key=_numeric_order):
        run, name = RunFolder(path.parent), str(path.parent)
        try:
            if run.is_genexps():
                summary = summarise(run)
                configs[name] = dict(_settings(run.config()))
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
    return Table(["run", "status", *differing, *_SCORE_COLUMNS], rows)


def _numeric_order(path: Path) -> list[str]:
    """Return a sort key that puts a sweep's job 2 before its job 10."""
    return [part.zfill(9) for part in path.parts]


def _differing_keys(configs: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({json.dumps(config.get(key), default=str) for config in configs}) > 1]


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

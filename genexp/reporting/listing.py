"""`runs`: the runs under a folder, and what tells them apart."""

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


def list_runs(folder: Path, whole_cells: bool = False) -> Table:
    facts: dict[str, list[Any]] = {}
    configs: dict[str, dict[str, Any]] = {}
    for path in sorted(folder.rglob("run.json"), key=lambda each: [part.zfill(9) for part in each.parts]):
        run, name = RunFolder(path.parent), str(path.parent)
        try:
            if run.is_genexps():
                summary, configs[name] = summarise(run), dict(_settings(run.config()))
                key, _ = deciding_metric([summary]) or ("", None)
                selected = [key.removeprefix("eval/"), summary.selected.get(key), summary.best_step]
                facts[name] = [summary.status, summary.step, *selected]
        except GenexpError as error:
            log.warning("%s", error)
            facts[name] = ["damaged", None, None, None, None]
    if not facts:
        raise GenexpError(f"there is no run under {folder}")
    keys = dict.fromkeys(key for config in configs.values() for key in config)
    differing = [key for key in keys if len({json.dumps(each.get(key), default=str) for each in configs.values()}) > 1]
    rows = [
        [name, own[0], *(_shown(configs.get(name, {}).get(key), whole_cells) for key in differing), *own[1:]]
        for name, own in facts.items()
    ]
    return Table(["run", "status", *differing, "step", "metric", "value", "selected step"], rows)


def _settings(values: Mapping[str, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Also within a mix or a list of callbacks, as overrides name them."""
    for key, value in leaves(values, parent):
        if isinstance(value, list) and any(isinstance(each, Mapping) for each in value) and not key.endswith(".rows"):
            yield from _settings({str(at): each for at, each in enumerate(value)}, f"{key}.")
        else:
            yield key, value


def _shown(value: Any, whole: bool) -> str | None:
    text = value if isinstance(value, str) or value is None else json.dumps(value, ensure_ascii=False, default=str)
    half = _LONGEST_SETTING // 2
    return f"{text[:half]}[...]{text[-half:]}" if text and len(text) > _LONGEST_SETTING and not whole else text

"""One wandb run that mirrors metrics.jsonl. Nothing that goes wrong here ends the job."""

import logging
import netrc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from genexp.data.images import load_image
from genexp.errors import describe
from genexp.evaluation.engine import Result
from genexp.runs.config import RunConfig, WandbSettings
from genexp.runs.folder import Event, RunFolder
from genexp.settings import build
from genexp.tracking import console

log = logging.getLogger(__name__)

# wandb silently drops a table's rows beyond this.
_MOST_TABLE_ROWS = 10_000
_IMAGE_SIDE = 256
_LONGEST_NAME = 128
_OFFLINE_SETTINGS = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}


def resolve_mode(asked: str) -> str:
    if asked != "auto":
        return asked
    if os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return os.environ["WANDB_MODE"]
    return "online" if has_credentials() else "offline"


def has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


class WandbMirror:
    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None
        self._offline = False
        self._sample_rows: dict[str, list[list[Any]]] = {}

    def start(self, saved_values: Mapping[str, Any]) -> None:
        mode = resolve_mode(self._config.wandb.mode)
        if mode == "online" and not has_credentials():
            log.warning("wandb has no credentials, so it logs offline. Run `wandb login`, or set WANDB_API_KEY.")
            mode = "offline"
        if mode == "online":
            with self._guard("couldn't connect, so it logs offline"):
                self._start(mode, saved_values)
        if mode != "disabled" and self._run is None:
            with self._guard("couldn't start"):
                self._start("offline", saved_values)

    def log(self, event: Event, results: Mapping[str, Result]) -> None:
        if self._run is None:
            return
        media: dict[str, Any] = {}
        with self._guard("couldn't build a table"):
            for name, result in results.items():
                media |= self._media(name, event["step"], result)
        with self._guard("couldn't log an event"):
            # The step is a field. Passing it as `step=` would drop rows after a resume.
            self._run.log(event | media)

    def summarise(self, results: Mapping[str, Any]) -> None:
        if self._run is not None and (best := results["best"]):
            with self._guard("couldn't write the summary"):
                selected = {f"best/{key.removeprefix('eval/')}": value for key, value in best["metrics"].items()}
                self._run.summary.update({"best/step": best["step"], "best/value": best["value"], **selected})

    def finish(self, exit_code: int) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        with self._guard("couldn't finish"):
            run.finish(exit_code=exit_code)
            if self._offline:
                parts = sorted((self._folder / "wandb").glob("offline-run-*"))  # each resume adds one
                console.say(
                    f"wandb ran offline. To upload the run: wandb sync {' '.join(map(console.for_shell, parts))}"
                )

    def _start(self, mode: str, saved_values: Mapping[str, Any]) -> None:
        self._offline = mode == "offline"
        if self._offline:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        # Tables are staged here until they are synced, so they have to travel with the run.
        os.environ.setdefault("WANDB_DATA_DIR", str(self._folder / "wandb"))
        import wandb

        # From the saved values, in which secrets are redacted.
        settings, manifest = build(WandbSettings, saved_values.get("wandb", {})), self._folder.manifest()
        self._run = wandb.init(
            mode=mode,  # type: ignore[arg-type]
            dir=self._folder.path,
            id=manifest["wandb_id"],
            resume=None if self._offline else "allow",
            project=settings.project,
            entity=settings.entity,
            group=settings.group or manifest["sweep"],
            name=settings.name or manifest["name"][-_LONGEST_NAME:],
            tags=settings.tags,
            job_type=self._config.mode,
            config=dict(saved_values),
            settings=wandb.Settings(
                silent=True, console="off", disable_git=True, **(_OFFLINE_SETTINGS if self._offline else {})
            ),
        )
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        for instance, evaluator in self._config.evaluators.items():
            for name, metric in evaluator.metrics.items():
                if metric.better:
                    summary = "last,max" if metric.better == "higher" else "last,min"
                    self._run.define_metric(f"eval/{instance}/{name}", step_metric="step", summary=summary)
        if not self._offline:
            console.say(f"wandb: {self._run.url}")

    def _media(self, name: str, step: int, result: Result) -> dict[str, Any]:
        import wandb

        media = {}
        shown = [row for row in result.samples[: self._config.wandb.samples] if row["prediction"] is not None]
        if shown:
            scores = [metric.mean_of for metric in self._config.evaluators[name].metrics.values() if metric.mean_of]
            with_images = any("image" in row for row in shown)
            rows = self._sample_rows.setdefault(name, [])
            for row in shown:
                texts = [row["prompt"] or "", str(row["prediction"]), "\n".join(row["references"])]
                image = [_image(row)] if with_images else []
                rows.append([step, row["index"], *image, *texts, *(row[score] for score in scores)])
            del rows[:-_MOST_TABLE_ROWS]
            columns = [
                "step",
                "index",
                *(["image"] if with_images else []),
                "prompt",
                "prediction",
                "references",
                *scores,
            ]
            media[f"samples/{name}"] = wandb.Table(columns=columns, data=rows)
        for title, table in result.tables.items():
            if len(table.rows) > _MOST_TABLE_ROWS:
                log.warning("wandb shows the first %d rows of %s. The run folder has all.", _MOST_TABLE_ROWS, title)
            media[f"tables/{name}/{title}"] = wandb.Table(columns=table.columns, data=table.rows[:_MOST_TABLE_ROWS])
            if title == "confusion_matrix":
                data = wandb.Table(columns=table.columns, data=table.rows[:_MOST_TABLE_ROWS])
                fields = dict(zip(("Actual", "Predicted", "nPredictions"), table.columns, strict=True))
                media[f"charts/{name}/{title}"] = wandb.plot_table(
                    "wandb/confusion_matrix/v1", data, fields, {"title": name}
                )
        return media

    @contextmanager
    def _guard(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning("wandb %s; metrics.jsonl is complete. %s", consequence, describe(error))


def _image(row: Mapping[str, Any]) -> Any:
    import wandb

    if "image" not in row:
        return None
    return wandb.Image(load_image(Path(row["image"]), f"row {row['index']}", at_most=_IMAGE_SIDE))

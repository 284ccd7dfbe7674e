"""One wandb run that mirrors metrics.jsonl. Nothing that goes wrong here ends the job, or holds it up."""

import atexit
import functools
import logging
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest import mock

from genexp.core.errors import describe
from genexp.core.settings import build
from genexp.evaluation.base import Metric, Table
from genexp.evaluation.result import Result
from genexp.evaluation.sample import Sample
from genexp.runs.config import RunConfig, WandbSettings
from genexp.runs.folder import RunFolder
from genexp.runs.records import Event, Results
from genexp.tracking import console
from genexp.tracking.wandb_tables import SamplesTable, table_media

log = logging.getLogger(__name__)

_FINISH_SECONDS = 120
_LONGEST_NAME, _LONGEST_TAG = 128, 64
_OFFLINE_SETTINGS = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True}


def resolve_mode(asked: str) -> str:
    if asked != "auto":
        return asked
    if os.environ.get("WANDB_MODE") in ("offline", "disabled"):
        return os.environ["WANDB_MODE"]
    return "online" if has_credentials() else "offline"


def has_credentials() -> bool:
    """Ask wandb whether it has an API key, without a prompt and without a network request."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        with mock.patch.dict(os.environ, WANDB_SILENT="true", WANDB_MODE="online"):  # Offline, it wouldn't look.
            return bool(wandb.login(prompt=False, verify=False))
    except wandb.Error as error:
        log.warning("wandb can't use its credentials. %s", error)
        return False


class WandbMirror:
    """After `start`, every call to wandb goes through a queue to a background thread, so training never waits."""

    def __init__(self, config: RunConfig, folder: RunFolder) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None
        self._mode = "disabled"
        self._offline_reason: str | None = None
        """Why the run is offline, if it was meant not to be."""
        self._samples: dict[str, SamplesTable] = {}
        self._defined: set[str] = set()
        self._queued_calls: queue.SimpleQueue[tuple[str, Callable[[], object]] | None] = queue.SimpleQueue()
        """Each call comes with the words for the warning if it fails. None ends the thread."""
        self._thread = threading.Thread(target=self._run_queued_calls, name="genexp-wandb", daemon=True)

    def start(self, saved_values: Mapping[str, Any]) -> None:
        # Tables are staged here until they are synced, so they have to travel with the run.
        os.environ.setdefault("WANDB_DATA_DIR", str(self._folder / "wandb"))
        with _warning_on_error("couldn't start"):
            mode = resolve_mode(self._config.wandb.mode)
            if mode == "online":
                self._offline_reason = self._try_online(saved_values)
            if mode != "disabled" and self._run is None:
                self._start("offline", saved_values)
                if self._offline_reason:
                    log.warning("wandb %s, so it logs offline. %s", self._offline_reason, self._how_to_sync())
        if self._run is not None:
            self._thread.start()

    def log(self, event: Event, results: Mapping[str, Result]) -> None:
        if run := self._run:
            for name in results.keys() - self._defined:
                self._defined.add(name)
                define = functools.partial(self._define, run, name, results[name].declared)
                self._queued_calls.put(("couldn't define a metric", define))
            shown = {
                name: (result.samples[: self._config.wandb.samples], result.tables) for name, result in results.items()
            }
            # The step is a field. Passing it as `step=` would drop rows after a resume.
            self._queued_calls.put(("couldn't log an event", lambda: run.log(event | self._media(event.step, shown))))

    def summarise(self, results: Results) -> None:
        if (run := self._run) and (best := results["best"]):
            summary = {f"best/{key.removeprefix('eval/')}": value for key, value in best["metrics"].items()}
            summary |= {"best/step": best["step"], "best/value": best["value"]}
            self._queued_calls.put(("couldn't write the summary", lambda: run.summary.update(summary)))

    def finish(self, exit_code: int) -> None:
        run, self._run = self._run, None
        if run is None:
            return
        finished = threading.Event()

        def close() -> None:
            run.finish(exit_code=exit_code)
            finished.set()

        self._queued_calls.put(("couldn't finish", close))
        self._queued_calls.put(None)
        self._thread.join(1.25 * _FINISH_SECONDS)
        if self._thread.is_alive():
            atexit.register(os._exit, exit_code)  # wandb's own exit hook would wait too
        if not finished.is_set():
            log.warning("wandb didn't finish; metrics.jsonl is complete. %s", self._how_to_sync())
        elif self._offline_reason:
            log.warning("wandb %s, so nothing was uploaded. %s", self._offline_reason, self._how_to_sync())
        elif self._mode == "offline":
            console.say(f"wandb ran offline. {self._how_to_sync()}")

    def _try_online(self, saved_values: Mapping[str, Any]) -> str | None:
        """Start an online run. Return None if that worked, and otherwise the reason why not."""
        if not has_credentials():
            return "has no credentials (run `wandb login`, or set WANDB_API_KEY)"
        try:
            self._start("online", saved_values)
        except Exception as error:
            import wandb

            wandb.teardown()  # Otherwise wandb's service would keep the run's id, which the offline run needs.
            return f"couldn't connect ({describe(error).splitlines()[0]})"
        console.say(f"wandb: {self._run.url}")
        return None

    def _start(self, mode: Any, saved_values: Mapping[str, Any]) -> None:
        self._mode = os.environ["WANDB_MODE"] = mode
        offline = mode == "offline"
        if offline:
            os.environ["WANDB_ERROR_REPORTING"] = "false"
        if project := os.environ.get("WANDB_PROJECT"):  # wandb checks it even where another is given
            os.environ["WANDB_PROJECT"] = _project_name(project)
        import wandb

        # These settings come from the saved values, because secrets are redacted there.
        settings = build(WandbSettings, saved_values.get("wandb", {}))
        manifest = self._folder.manifest()
        self._run = wandb.init(
            mode=mode,
            dir=self._folder.path,
            id=manifest["wandb_id"],
            resume=None if offline else "allow",
            project=_warn_if_changed("project", settings.project, _project_name(settings.project)),
            entity=settings.entity,
            group=settings.group or os.environ.get("WANDB_RUN_GROUP") or manifest["sweep"],
            name=settings.name or os.environ.get("WANDB_NAME") or manifest["name"][-_LONGEST_NAME:],
            tags=[_warn_if_changed("tags", tag, tag[:_LONGEST_TAG]) for tag in settings.tags if tag] or None,
            job_type=self._config.mode,
            config=dict(saved_values),
            settings=wandb.Settings(
                silent=True,
                console="off",
                disable_git=True,
                finish_timeout=_FINISH_SECONDS,
                finish_timeout_raises=True,
                **(_OFFLINE_SETTINGS if offline else {}),
            ),
        )
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")

    def _define(self, run: Any, instance: str, declared: Mapping[str, Metric]) -> None:
        self._samples[instance] = SamplesTable([metric.mean_of for metric in declared.values() if metric.mean_of])
        for name, metric in declared.items():
            if metric.better and "*" not in name:
                summary = "last,max" if metric.better == "higher" else "last,min"
                run.define_metric(f"eval/{instance}/{name}", step_metric="step", summary=summary)

    def _media(self, step: int, shown: Mapping[str, tuple[list[Sample], dict[str, Table]]]) -> dict[str, Any]:
        media: dict[str, Any] = {}
        with _warning_on_error("couldn't build a table"):
            for instance, (samples, tables) in shown.items():
                media |= table_media(instance, tables)
                if rows := [row for row in samples if row.prediction is not None]:
                    media[f"samples/{instance}"] = self._samples[instance].extended(step, rows)
        return media

    def _run_queued_calls(self) -> None:
        for consequence, work in iter(self._queued_calls.get, None):
            with _warning_on_error(consequence):
                work()

    def _how_to_sync(self) -> str:
        return f"To upload the run: wandb sync {' '.join(map(console.for_shell, self._folder.wandb_folders()))}"


def _project_name(name: str) -> str:
    return re.sub(r"[/\\#?%:]", "-", name)[:_LONGEST_NAME]


def _warn_if_changed(key: str, configured: str, accepted: str) -> str:
    """Return `accepted`, the form that wandb takes, with a warning if it isn't what the user configured."""
    if accepted != configured:
        log.warning("wandb.%s: wandb would refuse %r, so it gets %r.", key, configured, accepted)
    return accepted


@contextmanager
def _warning_on_error(consequence: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        log.warning("wandb %s; metrics.jsonl is complete. %s", consequence, describe(error))

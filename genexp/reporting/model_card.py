"""The model card of an export: README.md, with the hub's metadata. It holds no secret and no local path."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import yaml

from genexp.core import files, secrets
from genexp.core.requests import Kind
from genexp.data import hub
from genexp.evaluation.base import Table
from genexp.evaluation.presentation import Presentation
from genexp.models.checkpoint import INFO_NAME
from genexp.models.options import MERGED_FROM_4_BITS, ModelSettings
from genexp.reporting.tables import as_markdown, markdown_text
from genexp.runs import provenance, score_warnings
from genexp.runs.added_scores import AddedScores, all_events, whole_manifest
from genexp.runs.folder import RunFolder, read_events
from genexp.runs.lineage import adapters_settings, exported_step
from genexp.runs.manifest import saved_presentations
from genexp.runs.records import Event, metrics_in
from genexp.tracking import console


class _HubNames(NamedTuple):
    pipeline: str
    model_class: str


_KINDS = {
    "causal": _HubNames("text-generation", "AutoModelForCausalLM"),
    "seq2seq": _HubNames("text-generation", "AutoModelForSeq2SeqLM"),
    "vision": _HubNames("image-text-to-text", "AutoModelForImageTextToText"),
    "classifier": _HubNames("text-classification", "AutoModelForSequenceClassification"),
}
_SHOWN_SECTIONS = ("seed", "precision", "select", "early_stopping", "model", "data", "trainer", "eval")
# These say where or how a run was carried out, or hold the data itself.
_HIDDEN_KEY = re.compile(r"rows|base_url|request|hub_\w+|run_name|\w+_dir")
_PATH_KEY = re.compile(r"(\w+_)?(path|root|files?)|name|chat_template|_target_|function|loss|optimizer|callbacks")
_FOLDERS_IN_TEXT = re.compile(r"""(?<![^\s"'=])(~|\.\.?|file://)?/([\w.@+-]+/)+""")
_MAIN_PACKAGES = "genexp python torch transformers accelerate peft bitsandbytes trl datasets lm-eval".split()
_ON_4_BITS = (
    "The adapter was trained and scored on the base model quantised to 4 bits (NF4), which is in `base/` and needs "
    "`bitsandbytes`. On the unquantised base it gives other answers."
)


@dataclass(frozen=True, kw_only=True)
class _Facts:
    """What is known of the exported weights. A checkpoint that was moved out of its run knows little."""

    base_model: str
    step: int | None
    config: dict[str, Any]
    events: list[Event]
    run: RunFolder | None = None
    hub_commits: Mapping[str, str | None] = field(default_factory=dict)


def write_run_cards(run: RunFolder) -> None:
    """Write the cards of the run's model/ and merged/, or bring them up to date."""
    if not run.manifest().get("exported", True) or (step := exported_step(run)) is None:
        return
    for folder in (run / "model", run / "merged"):
        has_model = (folder / "config.json").is_file() or (folder / "genexp_model.json").is_file()
        if has_model and not folder.is_symlink():
            _write_card(folder, _facts_of_run(run, step), bool(adapters_settings(run / "model").get("quantize")))


def write_export_card(source: Path, folder: Path) -> None:
    """Write the card of `folder`, which was exported from the checkpoint or the adapter in `source`."""
    source = source.resolve()
    is_checkpoint = (source / INFO_NAME).is_file()
    record = files.read_json(source / (INFO_NAME if is_checkpoint else "genexp_model.json"))
    run = RunFolder(source.parent.parent if is_checkpoint else source.parent)
    in_its_place = source.parent.name == "checkpoints" if is_checkpoint else source.name == "model"
    step = record.get("step")
    if in_its_place and run.exists() and run.is_genexps():
        step = step if is_checkpoint else exported_step(run)
        facts = _facts_of_run(run, step)
    else:
        events = read_events(source / "metrics.jsonl", strict=False)
        settings = {name: value for name, value in record["model"].items() if value}
        facts = _Facts(base_model=record["model"]["name"], step=step, config={"model": settings}, events=events)
    _write_card(folder, facts, bool(record["model"].get("quantize")))


def _facts_of_run(run: RunFolder, step: int | None) -> _Facts:
    config, manifest = run.config(), run.manifest()
    config["eval"] = config.get("eval", {}) | AddedScores.of(run).configs()
    commits = dict(manifest["provenance"]["hub"]) if "provenance" in manifest else {}
    base_model = config.get("model", {}).get("name", ModelSettings.name)
    return _Facts(base_model=base_model, step=step, config=config, events=all_events(run), run=run, hub_commits=commits)


def _write_card(folder: Path, facts: _Facts, was_quantised: bool) -> None:
    path = folder / files.MODEL_CARD
    if os.path.lexists(path) and not files.is_unedited(path):
        return
    kind, is_adapter = _kind_in(folder)
    scores = _scores(facts)
    settings = {key: facts.config[key] for key in _SHOWN_SECTIONS if facts.config.get(key) not in (None, {})}
    sections = [
        f"---\n{_as_yaml(_metadata(facts, kind, is_adapter, scores))}---",
        *_introduction(facts, is_adapter),
        *([_ON_4_BITS if is_adapter else f"**Note:** {MERGED_FROM_4_BITS}"] if was_quantised else []),
        "## Scores",
        *_score_section(facts, scores),
        "## Loading",
        *_loading_section(folder, kind, is_adapter),
        "## Settings",
        _fenced(_as_yaml(_public(settings, "", facts)), "yaml"),
        *_provenance_section(facts),
    ]
    files.write_text(path, files.with_checksum(secrets.scrub("\n\n".join(sections), eagerly=False) + "\n\n"))


def _kind_in(folder: Path) -> tuple[Kind, bool]:
    """Return the kind of the model in the folder, and whether it is an adapter. None of its code is run."""
    from genexp.codecs.kinds import kind_of

    if (folder / "adapter_config.json").is_file():
        return files.read_json(folder / "genexp_model.json")["model"]["kind"], True
    config: Any = SimpleNamespace(**files.read_json(folder / "config.json"))
    return kind_of(config, getattr(config, "architectures", None) or []), False


class _Score(NamedTuple):
    evaluator: str
    metric: str
    value: float
    interval: tuple[float, float] | None
    n: int | None


def _scores(facts: _Facts) -> list[_Score]:
    """Return the scores of the exported weights, without those of single groups."""
    metrics = {} if facts.step is None else metrics_in(facts.events, facts.step)
    declared = whole_manifest(facts.run)["evaluators"] if facts.run else None
    scores = []
    for key, value in metrics.items():
        _, evaluator, name = key.split("/", 2)
        if declared is None:
            is_score = f"{key}_ci_low" in metrics
        else:
            is_score = name in declared.get(evaluator, {}) and declared[evaluator][name]["better"] is not None
        if is_score and not name.startswith("by/"):
            interval = (metrics.get(f"{key}_ci_low", math.nan), metrics.get(f"{key}_ci_high", math.nan))
            count = metrics.get(f"{key.rpartition('/')[0]}/n", metrics.get(f"eval/{evaluator}/n"))
            has_interval = not any(map(math.isnan, interval))
            scores.append(
                _Score(
                    evaluator, name, value, interval if has_interval else None, None if count is None else int(count)
                )
            )
    return scores


def _metadata(facts: _Facts, kind: Kind, is_adapter: bool, scores: list[_Score]) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": _KINDS[kind].pipeline,
        "tags": ["genexp", "lora"] if is_adapter else ["genexp"],
    }
    if _is_on_hub(facts.base_model, facts):
        metadata["base_model"] = facts.base_model
        metadata["base_model_relation"] = "adapter" if is_adapter else "finetune"
    if datasets := [path for path in _training_paths(facts) if f"datasets/{path}" in facts.hub_commits]:
        metadata["datasets"] = datasets
    results = []
    for evaluator in dict.fromkeys(score.evaluator for score in scores):
        finite = [score for score in scores if score.evaluator == evaluator and math.isfinite(score.value)]
        data = (facts.config.get("eval", {}).get(evaluator) or {}).get("data", {})
        dataset_id = data["path"] if f"datasets/{data.get('path')}" in facts.hub_commits else evaluator
        if finite:
            metrics = [{"type": score.metric, "value": score.value} for score in finite]
            dataset = {"name": evaluator, "type": dataset_id}
            results.append({"task": {"type": _KINDS[kind].pipeline}, "dataset": dataset, "metrics": metrics})
    if results:
        metadata["model-index"] = [{"name": _title(facts), "results": results}]
    return metadata


def _title(facts: _Facts) -> str:
    return f"{_public(facts.base_model, 'name', facts)}, fine-tuned"


def _introduction(facts: _Facts, is_adapter: bool) -> list[str]:
    base = markdown_text(_public(facts.base_model, "name", facts))
    commit = facts.hub_commits.get(facts.base_model)
    where = "not from the hub" if not _is_on_hub(facts.base_model, facts) else "its commit was not recorded"
    lines = [f"- Base model: {base} ({f'commit `{commit}`' if commit else where})"]
    if facts.run and (parent := facts.run.manifest().get("parent")):
        at_step = "" if parent["step"] is None else f", at step {parent['step']}"
        lines.append(f"- Started from: the run {markdown_text(Path(parent['path']).name)}{at_step}")
    for path in _training_paths(facts):
        commit = facts.hub_commits.get(f"datasets/{path}")
        name = markdown_text(_public(path, "path", facts))
        lines.append(f"- Training data: {name}" + (f" (commit `{commit}`)" if commit else ""))
    if facts.run and (rows := facts.run.manifest().get("training_data", {}).get("train_rows")):
        lines.append(f"- Training sequences: {rows:,}")
    if facts.step is not None:
        lines.append(f"- Weights: {'a LoRA adapter' if is_adapter else 'the whole model'}, at step {facts.step}")
    return [f"# {markdown_text(_title(facts))}", "\n".join(lines)]


def _score_section(facts: _Facts, scores: list[_Score]) -> list[str]:
    if not scores:
        return ["No score of these weights is on record."]
    rows = []
    for score in scores:
        interval = " to ".join(map(console.number, score.interval)) if score.interval else "none"
        rows.append([score.evaluator, score.metric, score.value, interval, score.n])
    paragraphs = [as_markdown(Table(["evaluator", "metric", "score", "95% interval", "n"], rows)).rstrip()]
    if select := facts.config.get("select"):
        paragraphs.append(f"The run selects its best step by {markdown_text(select)}, so that score is not held out.")
    presentations = saved_presentations(facts.run) if facts.run else {}
    metrics = Event(metrics_in(facts.events, facts.step))
    for name in dict.fromkeys(score.evaluator for score in scores):
        own_metrics = metrics.metrics_of(name)
        presentation = presentations.get(name, Presentation())
        warnings = list(score_warnings.about_scores(name, own_metrics, presentation).values())
        warnings += score_warnings.about_overlap(name, own_metrics)
        paragraphs += [f"**Warning:** {markdown_text(warning.replace('`', ''))}" for warning in warnings]
    return paragraphs


def _loading_section(folder: Path, kind: Kind, is_adapter: bool) -> list[str]:
    model_class = _KINDS[kind].model_class
    processor = "AutoProcessor" if kind == "vision" else "AutoTokenizer"
    config = files.read_json(folder / ("adapter_config.json" if is_adapter else "config.json"))
    trust = ", trust_remote_code=True" if "auto_map" in config else ""
    lines = [
        f"from transformers import {model_class}, {processor}",
        "",
        'path = "."  # this folder, or its id on the hub',
        f"model = {model_class}.from_pretrained(path{trust})",
        f"{'processor' if kind == 'vision' else 'tokenizer'} = {processor}.from_pretrained(path{trust})",
    ]
    paragraphs = [_fenced("\n".join(lines) + "\n", "python")]
    if is_adapter:
        paragraphs.append("This needs `peft`, and loads the base model that `adapter_config.json` names.")
    return paragraphs


def _provenance_section(facts: _Facts) -> list[str]:
    origin = facts.run.manifest().get("provenance") if facts.run else None
    if facts.run is None or origin is None:
        return []
    commits = provenance.commit_columns(facts.run)
    packages = [f"{name} {origin['packages'][name]}" for name in _MAIN_PACKAGES if name in origin["packages"]]
    entries = {
        "Git commit": commits["commit"],
        "Later commands": commits["later_commits"],
        "Packages": ", ".join(packages),
    }
    lines = [f"- {label}: {markdown_text(text)}" for label, text in entries.items() if text]
    lines += [
        f"- SHA-256 of {markdown_text(Path(name).name)}: `{checksum}`" for name, checksum in origin["code"].items()
    ]
    return ["## Provenance", "\n".join(lines)] if lines else []


def _training_paths(facts: _Facts) -> list[str]:
    data = facts.config.get("data") or {}
    paths = [part.get("path") for part in (data, *(data.get("mix") or ()))]
    return list(dict.fromkeys(filter(None, paths)))


def _is_on_hub(name: str, facts: _Facts) -> bool:
    """A relative path may look like a hub id, so this goes by the run's record, or else by the hub's cache."""
    if name in facts.hub_commits or f"datasets/{name}" in facts.hub_commits:
        return True
    revision = facts.config.get("model", {}).get("revision")
    return hub.is_hub_id(name) and hub.cached_commit(name, revision, "model") is not None


def _public(value: Any, key: str, facts: _Facts) -> Any:
    """Return settings as they may be published. A local path becomes its last part."""
    if isinstance(value, Mapping):
        shown = {
            name: item
            for name, item in value.items()
            if not _HIDDEN_KEY.fullmatch(str(name)) and item != secrets.REDACTED
        }
        return {name: _public(item, key if key == "data_files" else str(name), facts) for name, item in shown.items()}
    if isinstance(value, list):
        return [_public(item, key, facts) for item in value]
    if not isinstance(value, str) or _is_on_hub(value, facts):
        return value
    is_path = _PATH_KEY.fullmatch(key) or re.match(r"(~|\.\.?|/\w[^/]*)/", value)
    if is_path and "{" not in value and "\n" not in value:
        return Path(value.partition("?")[0]).name or value
    return _FOLDERS_IN_TEXT.sub("", value)


def _as_yaml(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _fenced(text: str, language: str) -> str:
    """Return a code block whose fence is longer than any run of backticks inside it."""
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}"

"""Showing a job's plan on the console, and writing it to `plan.output`."""

from pathlib import Path
from typing import Any

import transformers

from genexp.core import files
from genexp.core.errors import SettingError
from genexp.planning.summary import summarise_plan
from genexp.runs.config import RunConfig
from genexp.tracking import console

_PART_NAMES = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "gathered_weights": "gathered layers",
    "working_weights": "weights to evaluate with",
    "communication": "communication buffers",
    "activations": "activations and logits",
    "kv_cache": "KV cache",
}


def report_plan(config: RunConfig) -> None:
    output = Path(config.plan.output).expanduser() if config.plan.output else None
    if output and output.is_dir():
        raise SettingError("plan.output", f"{output} is a folder. Name a JSON file.")
    transformers.utils.logging.set_verbosity_error()
    plan = summarise_plan(config)
    console.say(
        f"{config.model.name}: {plan['parameters']:,} parameters, {plan['trained_parameters']:,} of them trained. "
        f"Planned for {plan['gpus']} x {plan['memory_gb']:g} GiB (plan.gpus, plan.memory_gb)."
    )
    _show_memory(plan)
    if plan["training"]:
        _show_training(plan["training"])
    if plan["eval"]:
        _show_evaluators(plan["eval"])
        _show_sensitivity(plan["eval"])
    for note in plan["notes"]:
        console.say(f"Note: {note}")
    _show_verdict(plan)
    if output:
        files.write_json(output, plan)
        console.say(f"Wrote {output}")


def _show_memory(plan: dict[str, Any]) -> None:
    phases = {"training": plan["training"]} if plan["training"] else {}
    phases |= {f"eval.{name}": evaluator for name, evaluator in plan["eval"].items()}
    rows = []
    for part, label in _PART_NAMES.items():
        sizes = [phase["parts_gb"].get(part) for phase in phases.values()]
        if any(sizes):
            rows.append([label, *(f"{size:.2f}" if size else "" for size in sizes)])
    rows.append(["peak", *(f"{phase['peak_gb']:.2f}" for phase in phases.values())])
    console.table(["GiB on a rank, at the peak of", *phases], rows)
    if plan["offloaded_gb"]:
        console.say(f"Each rank also keeps {plan['offloaded_gb']:.1f} GiB in CPU memory.")


def _show_training(training: dict[str, Any]) -> None:
    console.say(
        f"Training takes {training['steps']:,} steps of {training['global_batch']:,} rows, and "
        f"{training['tokens']:,} tokens in all. The longest of its {training['sequences']:,} sequences has "
        f"{training['longest_sequence']:,} tokens, and a rank's largest batch "
        f"about {training['largest_batch_tokens']:,}."
    )
    if reason := training["why_no_fast_step"]:
        console.say(f"It runs the model's own forward pass, with padding and whole logits ({reason}).")


def _show_evaluators(evaluators: dict[str, Any]) -> None:
    columns = {
        "rows": "rows",
        "input_tokens": "input tokens",
        "max_new_tokens": "new tokens, at most",
        "rows_in_flight": "rows in flight",
        "rows_in_flight_at_limit": "if all are long",
    }
    rows = []
    for name, evaluator in evaluators.items():
        rows.append([name, *(f"{evaluator[key]:,}" for key in columns), evaluator["weights"]])
    console.table(["one evaluation", *columns.values(), "weights"], rows)


def _show_sensitivity(evaluators: dict[str, Any]) -> None:
    rows = []
    for name, evaluator in evaluators.items():
        if sensitivity := evaluator["sensitivity"]:
            smallest = f"{100 * sensitivity['smallest_detectable']:.1f} points"
            needed = (f"{sensitivity[key]:,}" for key in ("rows_for_one_point", "rows_for_two_points"))
            rows.append([f"{name}/{sensitivity['metric']}", f"{sensitivity['independent_rows']:,}", smallest, *needed])
            share_changed = sensitivity["assumed_share_changed"]
    if rows:
        console.table(["comparing two models", "independent rows", "detects", "rows for 1 point", "for 2 points"], rows)
        console.say(f"This assumes that one model is right and the other wrong on {share_changed:.0%} of the rows.")


def _show_verdict(plan: dict[str, Any]) -> None:
    console.say(
        f"\nIt {'fits' if plan['fits'] else 'does not fit'}: tensors take {plan['peak_gb']:.2f} GiB on a rank, and may "
        f"take {plan['usable_gb']:.2f}. The rest is left for CUDA, NCCL and fragmentation, which are not modelled."
    )
    for number, change in enumerate(plan["changes"]):
        opening = "Or" if number else "It would fit"
        console.say(f"{opening} in {change['peak_gb']:.2f} GiB with: {' '.join(change['overrides'])}")
    if not plan["fits"] and not plan["changes"]:
        console.say("No usual setting makes it fit. Try shorter sequences, a lower max_new_tokens or a smaller model.")

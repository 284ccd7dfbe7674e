"""A job's plan as plain values, which `plan.output` holds as JSON. Sizes are in GiB."""

from typing import Any

from genexp.metrics.differences import TYPICAL_SHARE_CHANGED
from genexp.models.building import DEQUANTISABLE, quantisation_method
from genexp.planning.advice import as_overrides, changed, changes_that_fit
from genexp.planning.evaluation_data import Workload
from genexp.planning.evaluation_memory import EvaluationPlan
from genexp.planning.planner import GB, Planner, gpus_of, usable_bytes
from genexp.planning.skeleton import trained
from genexp.planning.tracing import trainer_value, why_no_fast_step
from genexp.planning.training_data import TrainingSample, global_batch
from genexp.planning.training_memory import Parts, optimizer_name, total
from genexp.runs.config import RunConfig


def summarise_plan(config: RunConfig) -> dict[str, Any]:
    planner = Planner(config)
    plan, skeleton, fits = planner.plan(config), planner.skeleton(config), planner.fits(config)
    notes = [*(planner.data.notes if planner.data else []), *_not_modelled(planner, config)]
    evaluators = {}
    for workload in planner.workloads:
        evaluation = plan.evaluations[workload.name]
        evaluators[workload.name] = _evaluator(workload, evaluation)
        notes += workload.notes + evaluation.notes
    changes = []
    for change in [] if fits else changes_that_fit(planner, config):
        peak = planner.plan(changed(config, change)).peak
        changes.append({"overrides": as_overrides(change), "peak_gb": _gb(total(peak))})
    training = None
    if planner.data and plan.training:
        training = _memory(plan.training) | _training(planner.data, config)
        training["why_no_fast_step"] = why_no_fast_step(skeleton, config)
    return {
        "peak_gb": _gb(total(plan.peak)),
        "fits": fits,
        "gpus": gpus_of(config),
        "memory_gb": config.plan.memory_gb,
        "usable_gb": _gb(usable_bytes(config)),
        "offloaded_gb": _gb(plan.offloaded),
        "parameters": sum(weight.count for weight in skeleton.weights),
        "trained_parameters": sum(weight.count for weight in trained(skeleton.weights)),
        "training": training,
        "eval": evaluators,
        "changes": changes,
        "notes": notes,
    }


def _gb(size: float) -> float:
    return round(size / GB, 6)


def _memory(parts: Parts) -> dict[str, Any]:
    return {"peak_gb": _gb(total(parts)), "parts_gb": {name: _gb(size) for name, size in parts.items()}}


def _training(data: TrainingSample, config: RunConfig) -> dict[str, Any]:
    gpus = gpus_of(config)
    return {
        "sequences": data.sequences,
        "longest_sequence": len(data.longest.ids),
        "largest_batch_tokens": sum(len(sequence.ids) for sequence in data.largest_batch(config, gpus)),
        "global_batch": global_batch(config, gpus),
        "steps": data.steps(config, gpus),
        "tokens": data.tokens(config, gpus),
    }


def _evaluator(workload: Workload, evaluation: EvaluationPlan) -> dict[str, Any]:
    sensitivity = None
    if workload.sensitivity:
        sensitivity = workload.sensitivity._asdict() | {"assumed_share_changed": TYPICAL_SHARE_CHANGED}
    return _memory(evaluation.parts) | {
        "weights": evaluation.weights,
        "rows": workload.rows,
        "rows_in_flight": evaluation.rows_in_flight,
        "rows_in_flight_at_limit": evaluation.rows_at_limit,
        "input_tokens": sum(work.tokens for work in workload.work),
        "max_new_tokens": sum(work.sequences * work.options.max_new_tokens for work in workload.work if work.options),
        "sensitivity": sensitivity,
    }


def _not_modelled(planner: Planner, config: RunConfig) -> list[str]:
    """Return a sentence for each setting of this job whose effect on memory the plan leaves out."""
    notes = []
    method = quantisation_method(planner.skeleton(config).blueprint.config)
    if method and method not in DEQUANTISABLE:
        notes.append(f"The model is quantised with {method}, and is counted as if it were not.")
    if config.launch.device == "cpu":
        notes.append("launch.device is cpu, and the plan is for GPUs.")
    for workload in planner.workloads:
        if not workload.work:
            notes.append(f"eval.{workload.name} calls the model in its own way, so only its weights are counted.")
    if not planner.data:
        return notes
    if optimizer_name(config) is None:
        notes.append("The optimizer's memory is not known, and is counted as AdamW's.")
    for name in ("_target_", "loss", "torch_compile", "use_liger_kernel", "label_smoothing_factor"):
        if trainer_value(config, name):
            notes.append(f"trainer.{name} is not modelled. The step is counted with the model's own loss.")
    if trainer_value(config, "activation_checkpointing_kwargs", {}).get("offload"):
        notes.append("Offloading activations is not modelled. They are counted on the GPU.")
    return notes

"""`make bench`: prints a Markdown table row per measurement, and fails if any answers disagree."""

import os

# Set before torch loads, for genexp and its peers alike.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.update(WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo")

import argparse
import functools
import statistics
import sys
from pathlib import Path

from benchmarks import contenders, training
from benchmarks.contenders import Job
from benchmarks.measuring import (
    CORES,
    DEVICE,
    FSDP_RANKS,
    Measurement,
    best_batch_size,
    best_matrix_product,
    measure,
    median,
)
from benchmarks.workloads import TEXT_MODELS, Workload, workloads

_OWN = ("ten_times", "twentieth", "training", "sharded_weights")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="workloads, as the first column names them")
    parser.add_argument("--model", default="", help="only models whose name holds this text")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows; a GPU needs 20 or so")
    options = parser.parse_args()
    if not os.environ.get("GENEXP_REFERENCE_DATA"):
        print("Skipped: set GENEXP_REFERENCE_DATA to the folder of public data that docs/performance.md describes.")
        return
    data = Path(os.environ["GENEXP_REFERENCE_DATA"])
    known = workloads(data, options.scale)
    chosen = options.only or [*known, *_OWN]
    if unknown := set(chosen) - {*known, *_OWN}:
        parser.error(f"unknown workloads {sorted(unknown)}. Choose from: {', '.join([*known, *_OWN])}")

    limit = best_matrix_product()
    print(f"{DEVICE}, {CORES} cores, {FSDP_RANKS} ranks under FSDP. Best matrix product: {limit / 1e9:.0f} GFLOP/s.")
    _header(
        "Work",
        "Model",
        "Peer (batch)",
        "Peer s",
        "genexp s",
        "Ratio",
        "Without oneDNN",
        "Target",
        "Peak GB, peer / genexp / without",
        "Of the limit",
        "Equal",
    )
    agreed = [
        _against_peer(name, workload, model, options.repeats, limit)
        for name, workload in known.items()
        for model in workload.models
        if name in chosen and options.model in model
    ]
    _header("Work", "Model", "A", "B", "A s", "B s", "B / A", "A GB", "B GB", "B / A")
    small, large = TEXT_MODELS
    if "ten_times" in chosen:
        for name in ("lines", "zeroshot"):
            _ten_times(name, Job(small, known[name].evaluator), options.repeats)
    if "twentieth" in chosen:
        evaluations = training.twenty_evaluations(small, data, _limited(known["zeroshot"].evaluator, 32))
        _pair("twentieth", small, "2nd", "20th", *(Measurement(*evaluations[each], None) for each in (1, 19)))
        print(f"<!-- seconds: {' '.join(f'{seconds:.2f}' for seconds, _ in evaluations)} -->")
    if "training" in chosen:
        steps = [
            (training.bare_step_seconds(small, data), training.genexp_step_seconds(small, data))
            for _ in range(options.repeats)
        ]
        _pair(
            "training",
            small,
            "Trainer",
            "genexp",
            *(Measurement(statistics.median(each), 0, None) for each in zip(*steps, strict=True)),
        )
    if "sharded_weights" in chosen:
        job = Job(large, _limited(known["lines"].evaluator, 16), sharded=True)
        both = [measure(functools.partial(contenders.genexp, job, "0", each), True) for each in ("gathered", "sharded")]
        _pair("sharded_weights", large, "gathered", "sharded", *both)
    if not all(agreed):
        sys.exit("Some answers differ from the peer's.")


def _against_peer(name: str, workload: Workload, model: str, repeats: int, limit: float) -> bool:
    job = Job(model, workload.evaluator, workload.sharded)
    data = workload.evaluator["data"]
    rows = (data.get("limit") or len(data["rows"])) // (FSDP_RANKS if job.sharded else 1)

    def run(contender: contenders.Peer, *args: object) -> Measurement:
        return measure(functools.partial(contender, job, *args), job.sharded)

    size, first = best_batch_size(functools.partial(run, workload.peer), workload.first_batch_size, rows)
    # Interleaved, so that a slow spell of the machine falls on all alike.
    rounds = [
        (run(workload.peer, size) if number else first, run(contenders.genexp), run(contenders.genexp, "0"))
        for number in range(repeats)
    ]
    peer, ours, plain = map(median, zip(*rounds, strict=True))
    equal = min(workload.agreement(each.answers.samples, peer.answers) for each in (ours, plain))
    _row(
        name,
        model.rpartition("/")[2],
        f"{workload.peer.__name__} ({size})",
        f"{peer.seconds:.1f}",
        f"{ours.seconds:.1f}",
        f"{peer.seconds / ours.seconds:.2f}",
        f"{peer.seconds / plain.seconds:.2f}",
        workload.target,
        " / ".join(f"{each.peak_bytes / 1e9:.2f}" for each in (peer, ours, plain)),
        f"{ours.answers.flops / ours.seconds / limit:.0%}",
        f"{equal:.0%}",
    )
    return equal == 1


def _ten_times(name: str, job: Job, repeats: int) -> None:
    """The same rows ten times over, so that the work really is ten times as much."""
    from genexp.data.sources import read_rows
    from genexp.data.spec import DataSpec

    data = job.evaluator["data"]
    rows = [dict(row.values) for row in read_rows(DataSpec(path=data["path"]))][: data["limit"]]
    jobs = [
        job._replace(evaluator=job.evaluator | {"data": data | {"path": None, "limit": None, "rows": rows * times}})
        for times in (1, 10)
    ]
    both = [median([measure(functools.partial(contenders.genexp, each)) for _ in range(repeats)]) for each in jobs]
    _pair(f"ten_times, {name}", job.model, f"{len(rows)} rows", f"{10 * len(rows)} rows", *both)


def _limited(evaluator: dict, rows: int) -> dict:
    return evaluator | {"data": evaluator["data"] | {"limit": rows}}


def _pair(name: str, model: str, name_a: str, name_b: str, a: Measurement, b: Measurement) -> None:
    times = (a.seconds, b.seconds, b.seconds / a.seconds)
    memory = (a.peak_bytes / 1e9, b.peak_bytes / 1e9, b.peak_bytes / a.peak_bytes) if a.peak_bytes else (None,) * 3
    _row(
        name,
        model.rpartition("/")[2],
        name_a,
        name_b,
        *("" if each is None else f"{each:.2f}" for each in times + memory),
    )


def _header(*columns: str) -> None:
    print()
    _row(*columns)
    _row(*["---"] * len(columns))


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

"""`make bench`: prints a Markdown table row per measurement, and fails if any answers disagree."""

import argparse
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import chat_training, contenders, large_model, pruning, stages, tokenising, training
from benchmarks.contenders import Job
from benchmarks.measuring import (
    CORES,
    FSDP_RANKS,
    Measurement,
    best_batch_size,
    best_matrix_products,
    device_name,
    measure,
    median,
)
from benchmarks.workloads import LARGE, SMALL, Workload, workloads

_SELF_COMPARISONS = (
    "penalty",
    "lora",
    "reproducible",
    "trl",
    "dpo",
    "grpo",
    "tokenising",
    "overlap",
    "ceiling",
    "large_model",
    "ten_times",
    "twentieth",
    "training",
    "sharded_weights",
    "pruning",
)
_PEER_COLUMNS = "Work|Model|Rows|Peer (batch)|Peer s|genexp s|Speed|Target|oneDNN off s|Peak GB|Of the limit|Equal"
_SELF_COMPARISON_COLUMNS = "Work|A|B|A s|B s|Speed|Peak GB"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="workloads, as the first column names them")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="workloads to leave out")
    parser.add_argument("--model", help="another language model for the comparisons with peers")
    parser.add_argument("--repeats", type=int, default=3, help="rounds to take the median of")
    parser.add_argument(
        "--no-search", action="store_true", help="run each peer at the batch size that docs/performance.md records"
    )
    parser.add_argument("--scale", type=float, default=1, help="multiplies the rows; a GPU needs 20 or so")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    if not os.environ.get("GENEXP_REFERENCE_DATA"):
        print("Skipped: set GENEXP_REFERENCE_DATA to the folder of public data that docs/performance.md describes.")
        return
    data = Path(os.environ["GENEXP_REFERENCE_DATA"])
    scratch = tempfile.TemporaryDirectory()
    os.environ["GENEXP_CACHE"] = scratch.name
    known = workloads(data, options.scale, Path(scratch.name))
    chosen = options.only or [*known, *_SELF_COMPARISONS]
    if unknown := {*chosen, *options.skip} - {*known, *_SELF_COMPARISONS}:
        parser.error(f"unknown workloads {sorted(unknown)}. Choose from: {', '.join([*known, *_SELF_COMPARISONS])}")
    chosen = [name for name in chosen if name not in options.skip]

    start = time.monotonic()
    flops_by_library = best_matrix_products()
    _describe_method(flops_by_library, options)
    _header(_PEER_COLUMNS)
    peak_flops = max(flops_by_library.values())
    agreed = [_against_peer(name, known[name], options, peak_flops) for name in chosen if name in known]
    _header(_SELF_COMPARISON_COLUMNS)
    for name, name_a, name_b, a, b in _against_itself(chosen, known, data, options.repeats):
        peaks = f"{a.peak_bytes / 1e9:.2f} / {b.peak_bytes / 1e9:.2f}" if a.peak_bytes else ""
        _row(name, name_a, name_b, f"{a.seconds:.2f}", f"{b.seconds:.2f}", f"{a.seconds / b.seconds:.2f}", peaks)
    if "pruning" in chosen:
        _header(pruning.COLUMNS)
        for cells in pruning.rows():
            _row(*cells)
    print(f"\nThis took {(time.monotonic() - start) / 60:.0f} minutes.")
    if not all(agreed):
        sys.exit("Some answers differ from the peer's.")


def _describe_method(flops_by_library: dict[str, float], options: argparse.Namespace) -> None:
    rates = ", ".join(f"{flops / 1e9:.0f} with {library}" for library, flops in flops_by_library.items())
    print(f"{device_name()}, {CORES} cores, {FSDP_RANKS} ranks under FSDP.")
    print(f"Best matrix product, in GFLOP/s: {rates}. The limit is the highest of these.")
    print("Times are of one round." if options.repeats == 1 else f"Times are medians of {options.repeats} rounds.")
    if options.no_search:
        print("The peers' batch sizes were not searched for. They are those that docs/performance.md records.")


def _against_peer(name: str, workload: Workload, options: argparse.Namespace, peak_flops: float) -> bool:
    """Time genexp and its peer on one workload, and print the row. Return False if their answers differ."""
    job = Job(options.model or workload.model, workload.evaluator, workload.sharded)

    def run(contender: contenders.Peer, *args: object) -> Measurement:
        return measure(functools.partial(contender, job, *args), job.sharded)

    size = workload.first_batch_size
    run_peer = functools.partial(run, workload.peer)
    first_of_genexp = run(contenders.genexp)
    rows = len(first_of_genexp.answers.samples)
    rows_per_rank = rows // (FSDP_RANKS if job.sharded else 1)
    if workload.target and not options.no_search:
        size, first_of_peer = best_batch_size(run_peer, size, rows_per_rank)
    else:
        first_of_peer = run_peer(size)
    # The two take turns, so that a slow spell of the machine falls on both alike.
    count = options.repeats if workload.target else 1
    rounds = [(first_of_peer, first_of_genexp)]
    for _ in range(count - 1):
        rounds.append((run_peer(size), run(contenders.genexp)))
    peer, ours = map(median, zip(*rounds, strict=True))
    without_onednn = None
    if "oneDNN" in ours.answers.path:
        without_onednn = measure(functools.partial(contenders.genexp, job._replace(without_onednn=True)), job.sharded)
    equal = None
    if workload.agreement:
        outcomes = [measurement.answers for measurement in (ours, without_onednn) if measurement]
        equal = min(workload.agreement(outcome.samples, peer.answers) for outcome in outcomes)
    work = [name, job.model.rpartition("/")[2], rows, f"{workload.peer.__name__} ({size})"]
    times = [f"{measurement.seconds:.1f}" for measurement in (peer, ours)]
    peaks = " / ".join(f"{measurement.peak_bytes / 1e9:.2f}" for measurement in (peer, ours))
    _row(
        *work,
        *times,
        f"{peer.seconds / ours.seconds:.2f}",
        workload.target or "",
        f"{without_onednn.seconds:.1f}" if without_onednn else "",
        peaks,
        f"{ours.answers.flops / ours.seconds / peak_flops:.0%}",
        "" if equal is None else f"{equal:.0%}",
    )
    return equal in (None, 1)


def _against_itself(
    chosen: list[str], known: dict[str, Workload], data: Path, repeats: int
) -> Iterator[tuple[str, str, str, Measurement, Measurement]]:
    """Yield (name, first label, second label, first measurement, second measurement) for the other comparisons."""
    plain = Job(LARGE, known["fewshot"].evaluator)
    penalised = plain.evaluator | {"generate": plain.evaluator["generate"] | {"repetition_penalty": 1.05}}
    variants = {
        "penalty": plain._replace(evaluator=penalised),
        "lora": plain._replace(lora=True),
        "reproducible": plain._replace(reproducible=True),
    }
    variants = {name: job for name, job in variants.items() if name in chosen}
    if variants:
        jobs = [plain, *variants.values()]
        rounds = [[measure(functools.partial(contenders.genexp, job)) for job in jobs] for _ in range(repeats)]
        without, *others = map(median, zip(*rounds, strict=True))
        for name, variant in zip(variants, others, strict=True):
            yield name, "without", "with", without, variant
    if "trl" in chosen:
        yield from chat_training.against_trl(data)
    for method in ("dpo", "grpo"):
        if method in chosen:
            yield method, "a TRL script's step", "genexp's", *stages.against_trl(method, repeats)
    if "tokenising" in chosen:
        yield "tokenising", "datasets.map", "genexp", *tokenising.against_map(data, repeats)
    if "overlap" in chosen:
        yield "overlap", "preparing the data", "finding the overlap", *tokenising.cost_of_overlap(data)
    if "ceiling" in chosen:
        for style in ("plain", "chat"):
            times = tokenising.cost_of_ceiling(data, chat=style == "chat")
            yield f"ceiling, {style}", "preparing the data", "finding the ceiling", *times
    if "large_model" in chosen:
        yield from large_model.loading_and_export()
    if "ten_times" in chosen:
        for name in ("lines", "zeroshot"):
            rows = known[name].evaluator["data"]["limit"]
            once, ten_times = (Job(SMALL, _limited(known[name].evaluator, rows * times)) for times in (1, 10))
            small = median([measure(functools.partial(contenders.genexp, once)) for _ in range(repeats)])
            large = measure(functools.partial(contenders.genexp, ten_times))
            yield f"ten_times, {name}", f"{rows} rows", f"{10 * rows} rows", small, large
    if "twentieth" in chosen:
        evaluations = training.twenty_evaluations(SMALL, data, _limited(known["zeroshot"].evaluator, 32))
        yield "twentieth", "2nd", "20th", evaluations[1], evaluations[19]
        yield "twentieth, medians", "2nd to 6th", "16th to 20th", median(evaluations[1:6]), median(evaluations[15:])
    if "training" in chosen:
        steps = [
            (training.bare_step_seconds(SMALL, data), training.genexp_step_seconds(SMALL, data)) for _ in range(repeats)
        ]
        bare, ours = (Measurement(statistics.median(seconds), 0, None) for seconds in zip(*steps, strict=True))
        yield "training", "Trainer's step", "genexp's", bare, ours
    if "sharded_weights" in chosen:
        job = Job(LARGE, _limited(known["lines"].evaluator, 16), sharded=True)
        gathered, sharded = (
            measure(functools.partial(contenders.genexp, job, mode), sharded=True) for mode in ("gathered", "sharded")
        )
        yield "sharded_weights", "gathered", "sharded", gathered, sharded


def _limited(evaluator: dict[str, Any], rows: int) -> dict[str, Any]:
    return evaluator | {"data": evaluator["data"] | {"limit": rows}}


def _header(columns: str) -> None:
    print()
    _row(*columns.split("|"))
    _row(*["---"] * (columns.count("|") + 1))


def _row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()

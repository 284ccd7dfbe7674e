"""The commands that work on existing run folders. Each imports its modules only when it runs, to start quickly."""

import argparse
import json
from pathlib import Path

from genexp.core.errors import GenexpError
from genexp.tracking import console

NAMES = ("evaluate", "rescore", "report", "compare", "runs", "export", "workspace")


def run(arguments: list[str]) -> None:
    parser = _parser()
    if arguments[0] in ("evaluate", "rescore"):  # Only these take Hydra's overrides beside their options.
        options, overrides = parser.parse_known_args(arguments)
        options.overrides = overrides
    else:
        options = parser.parse_args(arguments)
    options.command(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m genexp")
    commands = parser.add_subparsers(required=True)

    evaluate = commands.add_parser(
        "evaluate",
        description="Score a run's checkpoints, into that run.",
        epilog="Overrides, such as eval=[mmlu] or launch.nproc=1, and --config-dir work as in training.",
        allow_abbrev=False,
    )
    evaluate.add_argument("folder", type=Path, help="a run folder, finished or not")
    evaluate.add_argument("--steps", default="all", help="all (default), best, last, or steps such as 0,100")
    evaluate.add_argument("--watch", action="store_true", help="go on for as long as the run does")
    evaluate.add_argument(
        "--serve",
        metavar="COMMAND",
        help='score each checkpoint on a server that this starts, such as "vllm serve {model} --port {port}"',
    )
    evaluate.set_defaults(command=_evaluate)

    rescore = commands.add_parser(
        "rescore",
        description="Score every saved step of a run again, from its saved answers. No model is loaded.",
        epilog="Overrides of `eval` change an evaluator's scoring, or add one. eval.NAME=null leaves one out.",
        allow_abbrev=False,
    )
    rescore.add_argument("folder", type=Path, help="a run or sweep folder, finished or not")
    rescore.add_argument(
        "--keep-scores", action="store_true", help="score nothing, and record that an edit to the code changed no score"
    )
    rescore.set_defaults(command=_rescore)

    runs = commands.add_parser("runs", description="List runs with their status, differences and selected metric.")
    runs.add_argument("folder", type=Path, nargs="?", default=Path("outputs"), help="default: outputs")
    runs.add_argument("--csv", action="store_true", help="print CSV")
    runs.set_defaults(command=_runs)

    report = commands.add_parser(
        "report", description="Rebuild report.html and a sweep's summaries, or show several runs as stages."
    )
    report.add_argument(
        "folders", type=Path, nargs="+", help="a run or sweep folder, finished or not; or several of RUN or RUN@STEP"
    )
    report.add_argument("--output", type=Path, help="for several runs, the folder to write (default: LAST_RUN/stages)")
    report.set_defaults(command=_report)

    compare = commands.add_parser("compare", description="Paired differences between runs, with 95% intervals.")
    compare.add_argument(
        "folders", type=Path, nargs="+", help="RUN or RUN@STEP, the baseline first; or a sweep, for its two best"
    )
    compare.add_argument(
        "--step", type=int, help="the step to compare (default: each run's selected step, or its last)"
    )
    compare.add_argument("--flips", type=int, default=10, help="how many flipped examples to print (default: 10)")
    compare.add_argument("--json", action="store_true", help="print everything as JSON")
    compare.add_argument(
        "--trust-code",
        action="store_true",
        help="import the evaluator classes that the runs' configs name, for intervals that the runs didn't save",
    )
    compare.set_defaults(command=_compare)

    export = commands.add_parser("export", description="Write a checkpoint as a model that from_pretrained loads.")
    export.add_argument("checkpoint", type=Path, help="a folder such as RUN/checkpoints/checkpoint-100")
    export.add_argument("output", type=Path, help="a new folder")
    export.add_argument("--merge", action="store_true", help="merge a LoRA adapter into its base model")
    export.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the run's model.dtype")
    export.set_defaults(command=_export)

    workspace = commands.add_parser("workspace", description="Build a wandb workspace from a run's declared metrics.")
    workspace.add_argument("folder", type=Path, help="a run or sweep folder")
    workspace.add_argument("--entity", help="default: the run's wandb.entity")
    workspace.add_argument("--project", help="default: the run's wandb.project")
    workspace.add_argument("--dry-run", action="store_true", help="print the layout, and save nothing")
    workspace.set_defaults(command=_workspace)
    return parser


def _evaluate(options: argparse.Namespace) -> None:
    from genexp.app.evaluate_command import parse_request
    from genexp.app.hydra_app import run_app

    request = parse_request(options.steps, options.watch, options.serve)
    run_app([f"resume={options.folder.absolute()}", *options.overrides], request)


def _rescore(options: argparse.Namespace) -> None:
    from genexp.app.hydra_app import compose_on_run
    from genexp.app.rescore_command import keep_scores, rescore
    from genexp.reporting.sweep import summarise_sweep
    from genexp.runs.folder import RunFolder, runs_in
    from genexp.runs.scoring_code import scored_by

    if options.keep_scores and options.overrides:
        raise GenexpError(f"--keep-scores scores nothing, so it takes no overrides such as {options.overrides[0]}")
    is_sweep = not RunFolder(options.folder).exists()
    runs = [run for run in runs_in(options.folder) if scored_by(run)] if is_sweep else [RunFolder(options.folder)]
    for run in runs:
        if is_sweep:
            console.say(f"\n{run.path}")
        if options.keep_scores:
            keep_scores(run)
        else:
            rescore(run, compose_on_run(run, options.overrides))
    if is_sweep:
        summarise_sweep(options.folder)
    elif runs[0].manifest().get("sweep"):
        console.say("This run is a job of a sweep. Give `rescore` the sweep's folder, so that all are scored alike.")


def _runs(options: argparse.Namespace) -> None:
    from genexp.reporting.listing import list_runs
    from genexp.reporting.tables import as_csv

    table = list_runs(options.folder, whole_cells=options.csv)
    if options.csv:
        print(as_csv(table), end="")
    else:
        console.table(*table)


def _report(options: argparse.Namespace) -> None:
    from genexp.reporting.report import write_run_report
    from genexp.reporting.stages_report import report_stages
    from genexp.reporting.sweep import summarise_sweep
    from genexp.runs.folder import RunFolder

    folder, *others = options.folders
    if others:
        report_stages(options.folders, options.output)
    elif options.output:
        raise GenexpError("--output is for several runs. The report of one run or sweep is written into its folder.")
    elif RunFolder(folder).exists():
        console.say(f"Report: {write_run_report(RunFolder(folder))}")
    else:
        summarise_sweep(folder)


def _compare(options: argparse.Namespace) -> None:
    from genexp.reporting.compare import compare_runs, print_comparison

    comparisons = compare_runs(options.folders, options.step, options.trust_code)
    if options.json:
        print(json.dumps(comparisons, indent=2))
    else:
        for comparison in comparisons:
            print_comparison(comparison, options.flips)


def _export(options: argparse.Namespace) -> None:
    from genexp.models.export import export_checkpoint
    from genexp.reporting.model_card import write_export_card

    export_checkpoint(options.checkpoint, options.output, options.merge, options.dtype)
    write_export_card(options.checkpoint, options.output)
    console.say(f"Exported to {options.output}")


def _workspace(options: argparse.Namespace) -> None:
    from genexp.tracking.workspace import build_workspace, print_workspace, save_workspace

    workspace = build_workspace(options.folder, options.entity, options.project)
    if options.dry_run:
        print_workspace(workspace)
    else:
        console.say(f"Workspace: {save_workspace(workspace)}")

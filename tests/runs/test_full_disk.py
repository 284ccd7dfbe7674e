"""A line that a full disk cut short costs only itself, in every file that genexp appends to."""

import json
import resource
import signal
from contextlib import contextmanager

import pytest

from genexp.app import commands
from genexp.core.errors import GenexpError
from genexp.runs.folder import RunFolder
from tests.support.commands import command
from tests.support.jobs import scoring_run

FIRST, SECOND = {"step": 1, "eval/a/n": 3}, {"step": 2, "eval/a/n": 3}


@contextmanager
def files_limited_to(size):
    """The kernel then writes what fits and refuses the rest, as on a full disk."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_failed_append_leaves_the_file_as_it_was(tmp_path):
    run = RunFolder(tmp_path)
    run.append_event(FIRST)
    before = (run / "metrics.jsonl").read_bytes()
    with files_limited_to(len(before) + 9), pytest.raises(GenexpError, match="Is the disk full"):
        run.append_event(SECOND)
    assert (run / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize("earlier", [[], [FIRST]])
def test_an_append_replaces_a_line_that_was_cut_anywhere(tmp_path, earlier):
    run, line = RunFolder(tmp_path), json.dumps(SECOND)
    whole = "".join(json.dumps(event) + "\n" for event in earlier)
    for length in range(len(line) + 1):
        (run / "metrics.jsonl").write_text(whole + line[:length])
        run.append_event(SECOND)
        assert (run / "metrics.jsonl").read_text() == f"{whole}{line}\n"


def test_a_record_in_which_a_release_appended_to_a_torn_line_opens(tmp_path):
    run, line = RunFolder(tmp_path), json.dumps(SECOND)
    for length in range(1, len(line) + 1):
        (run / "metrics.jsonl").write_text(f"{json.dumps(FIRST)}\n{line[:length]}{line}\n")
        assert run.events() == [FIRST, SECOND]


def test_a_damaged_job_does_not_cost_its_sweep_the_report(tmp_path, caplog):
    jobs = [scoring_run(tmp_path / str(number), ["yes", "no"]) for number in range(3)]
    (jobs[1] / "metrics.jsonl").write_text("\0\0\0\n")
    commands.run(["report", str(tmp_path)])
    assert [line.split(",")[0] for line in (tmp_path / "summary.csv").read_text().splitlines()[1:]] == ['"0"', '"2"']
    assert "1/metrics.jsonl is damaged in line 1. That job is left out" in caplog.text


@pytest.mark.slow
def test_a_sweep_survives_a_torn_line_in_its_ledger(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prediction": "a", "references": ["a"]}\n')
    (tmp_path / "tear.py").write_text(
        "def tear(prediction, references, row):\n    open('sweep/.genexp-jobs', 'a').write('7 fin')\n    return 1\n"
    )
    evaluator = ["eval.a.type=function", "eval.a.function=tear.py:tear", "eval.a.data.path=rows.jsonl"]
    settings = ["mode=score", "wandb.mode=disabled", "hydra.sweep.dir=sweep", "seed=1,2"]
    assert "Summary:" in command("-m", *evaluator, *settings, cwd=tmp_path)

"""`evaluate`: scoring a run's checkpoints afterwards, or beside it."""

import csv
import io
import shutil

import pytest

from genexp.app import commands
from genexp.runs.added_scores import AddedScores
from genexp.runs.folder import RunFolder
from tests.support.commands import command, started
from tests.support.jobs import HELD_OUT, ROOT, SHARDED, run, wait_until
from tests.support.weights import curve

pytestmark = pytest.mark.slow

JOB = {
    "trainer": {"max_steps": 6, "save_steps": 2, "eval_steps": 2},
    "eval": {"own": {"type": "perplexity", "data": HELD_OUT}},
    "select": "own/loss",
}
AGAIN = ["eval.again.type=perplexity", "eval.again.data=${eval.own.data}"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return run(tmp_path_factory.mktemp("trained"), JOB, SHARDED, ranks=2)


@pytest.fixture
def copy(trained, tmp_path):
    return RunFolder(shutil.copytree(trained.path, tmp_path / "run"))


def contents(run):
    return {path: path.read_bytes() for path in run.path.rglob("*") if path.is_file() and path.name != "report.html"}


def test_checkpoints_are_scored_at_their_steps_once_and_a_resume_keeps_what_it_does_not_redo(tmp_path, copy):
    before, own, record = contents(copy), curve(copy, "own/loss"), AddedScores.of(copy)
    command("evaluate", "run", "--steps", "0,best", *AGAIN, "fsdp=none", cwd=tmp_path)
    assert curve(record, "again/loss") == pytest.approx({step: own[step] for step in (0, 6)}, rel=1e-5)
    assert "step 6" not in command("evaluate", "run", cwd=tmp_path)
    assert curve(record, "again/loss") == pytest.approx(own, rel=1e-5)
    assert contents(copy).items() >= before.items()
    assert "eval/again/perplexity" in (copy / "report.html").read_text()
    assert "again, 7 paired examples" in command("compare", "run@2", "run@6", cwd=tmp_path)

    shutil.rmtree(copy / "checkpoints/checkpoint-6")
    (copy / "results.json").unlink()
    run(copy.path, JOB, SHARDED, {"resume": "auto"}, ranks=2)
    assert sorted(curve(record, "again/loss")) == copy.sample_steps("again") == [0, 2, 4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", "3", *AGAIN], "there is no checkpoint of step 3, only of [2, 4, 6]"),
        (["--steps", "first"], "--steps: expected all, best, last"),
        (["eval.own.data.limit=2"], "Add an evaluator under another name"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(tmp_path, copy, arguments, message):
    output = command("evaluate", "run", *arguments, cwd=tmp_path, status=1)
    assert message in output
    assert "Loading" not in output


def test_watching_follows_a_live_run_and_survives_a_rotation(tmp_path, trained, copy):
    """The test stands in for the training job: it holds the lock, and moves checkpoints in and out."""
    waiting = tmp_path / "waiting"
    shutil.move(copy / "checkpoints/checkpoint-6", waiting)
    slow = [f"eval.again._target_={ROOT}/tests/support/faulty.py:Faulty", "eval.again.fault=dawdle", AGAIN[1]]
    record, output = AddedScores.of(copy), tmp_path / "output"
    with started("evaluate", "run", "--watch", *slow, "fsdp=none", cwd=tmp_path) as watcher:
        with copy.lock():
            wait_until(lambda: "Loading" in output.read_text())
            shutil.rmtree(copy / "checkpoints/checkpoint-4")
            wait_until(lambda: "step 4 was removed" in output.read_text())
            assert "in use" in command("evaluate", "run", cwd=tmp_path, status=1)
            shutil.move(waiting, copy / "checkpoints/checkpoint-6")
            wait_until(lambda: 6 in copy.sample_steps("again"))
            assert watcher.poll() is None
        assert watcher.wait(60) == 0
    assert list(curve(record, "again/exact_match")) == [2, 6]
    assert copy.events() == trained.events()


def test_a_released_run_is_scored_and_listed(tmp_path, capsys):
    old = RunFolder(shutil.copytree(ROOT / "tests/stored_runs/version-1", tmp_path / "runs/old"))
    shutil.copytree(ROOT / "tests/stored_runs/version-1-unfinished", tmp_path / "runs/unfinished")
    again = ["eval.again.type=perplexity", "eval.again.data=${eval.heldout.data}"]
    command("evaluate", old.path, "--steps", "last", *again, "fsdp=none", cwd=tmp_path)
    assert curve(AddedScores.of(old), "again/loss") == {4: pytest.approx(curve(old, "heldout/loss")[4], rel=1e-5)}
    commands.run(["runs", str(tmp_path / "runs"), "--csv"])
    first, second = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert (first["status"], float(first["value"]), second["status"]) == (
        "finished",
        old.results()["best"]["value"],
        "failed",
    )
    assert (first["trainer.max_steps"], second["trainer.max_steps"]) == ("4", "6")
    assert "mode" not in first


def test_an_evaluator_that_failed_can_be_corrected_under_its_name(tmp_path, copy):
    (tmp_path / "m.py").write_text(
        "wrong = lambda text, references, row: 1 / 0\nright = lambda text, references, row: 1"
    )
    mine = [
        "evaluate",
        "run",
        "--steps",
        "last",
        "fsdp=none",
        "eval.mine.type=function",
        "eval.mine.data=${eval.own.data}",
    ]
    command(*mine, "eval.mine.function=m.py:wrong", cwd=tmp_path, status=1)
    command(*mine, "eval.mine.function=m.py:right", cwd=tmp_path)
    assert curve(AddedScores.of(copy), "mine/right") == {6: 1}


def test_a_test_set_added_afterwards_is_scored_once_and_checked_for_overlap(tmp_path, copy):
    test_set = ["eval.test.type=perplexity", "eval.test.data=${data}", "eval.test.every=end"]
    output = command("evaluate", "run", *test_set, cwd=tmp_path)
    assert copy.sample_steps("test") == [copy.results()["best"]["step"]]
    assert all(row["seen_in_training"] for row in copy.samples("test", *copy.sample_steps("test")))
    assert "occur in the training data" in output

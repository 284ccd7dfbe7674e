"""`report RUN RUN ...`."""

import csv
import shutil

import pytest
from scipy import stats

from genexp.app import commands
from genexp.core.errors import GenexpError
from genexp.reporting.stages import stages_of
from genexp.runs.folder import RunFolder
from tests.support.browser import column
from tests.support.jobs import TINY_JOB, run, scoring_run
from tests.support.weights import curve, sampled

pytestmark = pytest.mark.slow

LONG_NAME = "wrong_exchange_rate_for_cash_withdrawal"


def texts(letters):
    return {"rows": [{"text": letters * (3 + number)} for number in range(12)], "packing": False}


def fit(letters):
    return {"type": "perplexity", "data": texts(letters), "bootstrap": 100}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Each stage learns other letters and forgets the earlier ones. The folder is moved afterwards."""
    folder = tmp_path_factory.mktemp("stages") / "before-the-move"
    job = TINY_JOB | {"trainer": {"max_steps": 8, "learning_rate": 1e-2}}
    shared = {"ab": fit("ab"), LONG_NAME: fit("cd")}
    run(folder / "sft", base=job | {"data": texts("ab"), "eval": shared})
    child = job | {"model": {"name": str(folder / "sft")}}
    run(folder / "<b>second", base=child | {"data": texts("cd"), "eval": shared})
    run(folder / "sibling", base=child | {"data": texts("ef"), "eval": {"ab": fit("ba"), "new": fit("ef")}})
    moved = folder.rename(folder.with_name("runs"))
    return [RunFolder(moved / name) for name in ("sft", "<b>second", "sibling")]


def reported(folder, *runs):
    commands.run(["report", *(str(done.path) for done in runs), "--output", str(folder)])
    with (folder / "stages.csv").open() as stream:
        return {(row["stage"], f"{row['evaluator']}/{row['metric']}"): row for row in csv.DictReader(stream)}


def test_stages_come_in_order_of_descent_and_what_one_broke_is_said(family, tmp_path, capsys):
    sft, second, _ = family
    rows = reported(tmp_path, second, sft)
    assert list(dict.fromkeys(stage for stage, _ in rows)) == ["sft", "<b>second"]
    first, broken = rows["sft", "ab/loss"], rows["<b>second", "ab/loss"]
    assert (first["compared_with"], first["verdict"]) == ("its step 0", "better")
    assert (broken["compared_with"], broken["verdict"]) == ("sft", "worse")
    assert float(broken["change"]) == pytest.approx(curve(second, "ab/loss")[8] - curve(sft, "ab/loss")[8])
    assert "<b>second: worse in ab (perplexity, loss" in capsys.readouterr().out
    assert r"\<b\>second: worse in ab (perplexity" in (tmp_path / "stages.md").read_text()


def test_a_sibling_is_compared_with_its_parent_or_else_with_its_step_0(family):
    _, _, sibling = stages_of([done.path for done in family])
    assert (sibling.before.name, sibling.started_from) == ("sft", "sft at step 8")
    assert {score.baseline for score in sibling.scores} == {"its step 0"}
    assert {score.evaluator for score in sibling.scores if score.is_of_other_rows} == {"ab"}
    assert [note.partition(",")[0] for note in sibling.notes] == [
        "eval.ab has other rows or metrics in sft",
        "sft lacks eval.new",
        f"It lacks eval.{LONG_NAME} of sft",
    ]


def test_a_change_from_a_run_that_is_no_ancestor_is_not_put_down_to_training(family):
    sft, second, sibling = family
    assert stages_of([sibling.path, second.path])[1].notes[-1].startswith("It did not start from sibling")
    stages = stages_of([sft.path.with_name("sft@0"), sft.path.with_name("sft@8"), second.path])
    assert [(stage.before.name, stage.notes) for stage in stages[1:]] == [("sft@0", []), ("sft@8", [])]


def test_unrelated_runs_stay_as_given_and_their_change_is_paired(tmp_path):
    answers = ["yes"] * 120 + ["no"] * 80
    a = scoring_run(tmp_path / "z/run", answers)
    b = scoring_run(tmp_path / "a/run", ["no"] * 30 + answers[30:190] + ["yes"] * 10)
    row = reported(tmp_path / "out", a, b)["a/run", "qa/exact_match"]
    paired = stats.ttest_rel(sampled(b, "qa", 0, "exact_match"), sampled(a, "qa", 0, "exact_match"))
    assert (row["compared_with"], float(row["change"]), row["verdict"]) == ("z/run", pytest.approx(-0.1), "worse")
    interval = float(row["change_ci_low"]), float(row["change_ci_high"])
    assert interval == pytest.approx(tuple(paired.confidence_interval()), abs=0.01)


def test_it_replaces_only_its_own_files(family, tmp_path):
    sft, second, _ = (RunFolder(shutil.copytree(done.path, tmp_path / done.path.name)) for done in family)
    for _ in range(2):
        commands.run(["report", str(sft.path), str(second.path)])
    (second / "stages/stages.md").write_text("my notes")
    with pytest.raises(GenexpError, match="stages.md is not genexp's"):
        commands.run(["report", str(sft.path), str(second.path)])
    with pytest.raises(GenexpError, match="has the report of a run"):
        reported(sft.path, sft, second)
    with pytest.raises(GenexpError, match="given twice"):
        reported(tmp_path / "out", sft, sft)


def test_the_page_shows_every_stage_and_fits_a_laptop(family, tmp_path, open_report):
    rows = reported(tmp_path, *family)
    page = open_report(tmp_path)
    assert column(page, "stages", 2) == ["sft", "<b>second", "sibling"]
    cell = page.locator("#stage-scores tbody tr", has_text="ab/loss").locator("td").nth(3).inner_text()
    assert f"+{float(rows['<b>second', 'ab/loss']['change']):.3f}" in cell
    assert "worse" in cell
    for width in (683, 900, 1024, 1366):
        page.set_viewport_size({"width": width, "height": 700})
        page.wait_for_function(
            "[document.documentElement, ...document.querySelectorAll('.frame')]"
            ".every((node) => node.scrollWidth <= node.clientWidth)",
            timeout=10_000,
        )
    page.locator("#stages a").nth(1).click()
    assert page.title() == "<b>second | genexp"

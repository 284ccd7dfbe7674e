"""report.html in a real browser."""

import csv
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from genexp.app import commands
from genexp.core.errors import GenexpError
from genexp.reporting.report import write_run_report
from tests.support.jobs import EVALUATORS, run, scoring_run
from tests.support.vision import captioned_images, save_vision_model

HOSTILE = '</script><script>window.owned = 1</script><img src="http://127.0.0.1:9/x" onerror="window.owned = 1">'
_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=[*_NO_NETWORK, "--host-resolver-rules=MAP * ~NOTFOUND"]
        )


@pytest.fixture
def open_report(browser):
    """Whatever a test does, the page must raise no error, run no foreign script and request nothing."""
    page, problems = browser.new_page(), []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))

    def open_(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield open_
    assert page.evaluate("window.owned") is None
    assert not problems
    page.close()


def column(page, table, number):
    return page.locator(f"#{table} tbody tr td:nth-child({number})").all_text_contents()


def test_filtering_to_wrong_answers_shows_them_as_text(tmp_path, open_report):
    page = open_report(scoring_run(tmp_path, ["yes", HOSTILE, "yes", "no"]))
    assert column(page, "samples", 1) == ["0", "1", "2", "3"]
    page.select_option("#filter", "wrong")
    assert column(page, "samples", 3) == [HOSTILE, "no"]
    page.fill("#search", "ONERROR")
    assert column(page, "samples", 1) == ["1"]
    expect(page.locator("#subset")).to_be_empty()


def test_curves_and_one_example_across_steps(tmp_path, open_report):
    done = run(tmp_path, EVALUATORS, {"trainer": {"eval_steps": 2}, "select": "heldout/perplexity"})
    page = open_report(done)
    page.wait_for_selector(".js-plotly-plot")
    low, high, line, ring = page.evaluate("document.querySelector('.js-plotly-plot').data.map((trace) => trace.y)")
    events = [event for event in done.events() if "eval/heldout/n" in event]
    expected = [[event[f"eval/heldout/perplexity{part}"] for event in events] for part in ("_ci_low", "_ci_high", "")]
    assert ([low, high, line], ring) == (expected, [done.results()["best"]["value"]])
    page.locator("#samples tbody tr").nth(2).click()
    answers = [done.samples("dates", step)[2]["prediction"] for step in (0, 2, 4)]
    assert column(page, "history", 2) == [text.removeprefix(" ") if text.strip() else "(empty)" for text in answers]


def test_images_and_the_confusion_matrix(tmp_path, open_report):
    captions = {
        "type": "captioning",
        "data": {"rows": captioned_images(tmp_path, 2)},
        "generate": {"max_new_tokens": 2},
    }
    model = {"name": str(save_vision_model("git", tmp_path / "git"))}
    page = open_report(run(tmp_path / "a", {"mode": "eval", "model": model, "eval": {"c": captions}}))
    expect(page.locator("#example img")).to_have_js_property("naturalWidth", 50)
    classes = {"type": "classification", "data": {"rows": [{"label": HOSTILE, "prediction": "b"}] * 2}}
    page = open_report(run(tmp_path / "b", {"mode": "score", "eval": {"c": classes}}))
    expect(page.locator(".chart.tall .xtick text").first).to_have_text(HOSTILE)


def test_a_sweep_sorts_and_its_csv_holds_no_formula(tmp_path, open_report, capsys):
    notes = ["=1+1", HOSTILE, "\x1b[2J@x"]
    for number, right in enumerate((1, 3, 2)):
        overrides = [f"lr={(1e-3, 1e-5, 0.1)[number]}", f"note={notes[number]}"]
        scoring_run(tmp_path / str(number), ["yes"] * right + ["no"] * (4 - right), overrides=overrides, sweep="s")
    commands.run(["report", str(tmp_path)])
    assert "\x1b[2J" not in capsys.readouterr().out
    with (tmp_path / "summary.csv").open(newline="") as stream:
        assert [row["note"] for row in csv.DictReader(stream)] == [HOSTILE, "\\x1b[2J@x", "'=1+1"]
    page = open_report(tmp_path)
    assert column(page, "jobs", 2) == ["#1", "#2", "#0"]
    for expected in (["1e-05", "0.001", "0.1"], ["0.1", "0.001", "1e-05"]):
        page.locator("#jobs th button").get_by_text("lr", exact=True).click()
        assert column(page, "jobs", 3) == expected


def test_a_failed_run_gets_a_report(tmp_path, open_report):
    with pytest.raises(GenexpError):
        run(tmp_path, EVALUATORS, {"trainer": {"learning_rate": 1e30}})
    (tmp_path / "report.html").unlink()
    with (tmp_path / "metrics.jsonl").open("a") as stream:
        stream.write('{"step": 9, "cut o')
    commands.run(["report", str(tmp_path)])
    page = open_report(tmp_path)
    expect(page.locator("h1 .pill")).to_have_text("failed")
    expect(page.locator("pre.error")).to_contain_text("Try a lower learning rate")
    assert len(column(page, "samples", 1)) == 7


def test_a_large_run_shows_a_subset_and_says_so(tmp_path, open_report):
    done = scoring_run(tmp_path, ["yes", "no"])
    (event,), (row, _) = done.events(), done.samples("qa", 0)
    for step in range(20):
        rows = (
            row | {"index": n, "prompt": f"question {n} " * 9, "prediction": f"answer {n} {step}"}
            for n in range(10_000)
        )
        done.samples_path("qa", step).write_text("".join(json.dumps(each) + "\n" for each in rows))
        done.append_event(event | {"step": step})
    assert write_run_report(done).stat().st_size < 10e6
    expect(open_report(done).locator("#subset")).to_contain_text("2,000 of 10,000 examples")

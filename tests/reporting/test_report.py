"""report.html in a real browser."""

import csv
import json
import re

import pytest
from playwright.sync_api import expect

from genexp.app import commands
from genexp.core.errors import GenexpError
from genexp.reporting.report import write_run_report
from genexp.runs.folder import RunFolder
from tests.support.browser import HOSTILE, column, plot
from tests.support.jobs import EVALUATORS, run, scoring_run
from tests.support.recorded import recorded_run
from tests.support.vision import captioned_images, save_vision_model


def over_steps(folder, evaluator, rows_at, **options):
    """A run whose evaluator scored these rows at steps 0, 10 and so on."""

    evaluators_at = {10 * number: {"qa": evaluator | {"data": {"rows": rows}}} for number, rows in enumerate(rows_at)}
    return recorded_run(folder, evaluators_at, **options)


def answered(*predictions):
    return [
        {"prediction": prediction, "references": ["y"], "topic": "ab"[index % 2]}
        for index, prediction in enumerate(predictions)
    ]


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
    low, high, line, ring = plot(page, "eval/heldout/perplexity").evaluate(
        "(plot) => plot.data.map((trace) => trace.y)"
    )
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
    expect(page.locator("#example .pill").first).to_have_text("0.000")  # a CIDEr of 0 is a low score, and not "wrong"
    classes = {"type": "classification", "data": {"rows": [{"label": HOSTILE, "prediction": "b"}] * 2}}
    page = open_report(run(tmp_path / "b", {"mode": "score", "eval": {"c": classes}}))
    expect(page.locator(".chart.tall .xtick text").first).to_contain_text("</script>")
    assert column(page, "confused", 1) == [HOSTILE]
    (tmp_path / "0.png").unlink()
    page = open_report(write_run_report(RunFolder(tmp_path / "a")).parent)
    expect(page.locator("#example")).to_contain_text("picture missing or unreadable")
    expect(page.locator("#subset")).to_contain_text("Pictures not shown: 1.")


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


@pytest.mark.reference
def test_a_large_run_shows_a_subset_and_says_so(tmp_path, open_report):
    done = scoring_run(tmp_path, ["yes", "no"])
    (event,), (row, _) = done.events(), done.samples("qa", 0)
    for step in range(20):
        rows = (
            row | {"index": n, "prompt": f"question {n} " * 9, "prediction": f"answer {n} {step}"}
            for n in range(10_000)
        )
        done.samples_path("qa", step).write_text("".join(json.dumps(row) + "\n" for row in rows))
        done.append_event(event | {"step": step})
    assert write_run_report(done).stat().st_size < 12e6
    expect(open_report(done).locator("#subset")).to_contain_text("5,000 of 10,000 examples")


def test_at_its_limits_of_text_pictures_and_jobs_it_says_what_is_left_out(tmp_path, open_report, monkeypatch):
    monkeypatch.setattr("genexp.reporting.samples._MOST_CHARACTERS", 40_000)
    monkeypatch.setattr("genexp.reporting.pictures.MOST_PICTURES", 1)
    monkeypatch.setattr("genexp.reporting.report._MOST_RUNS_WITH_SAMPLES", 1)
    images = [row["image"] for row in captioned_images(tmp_path, 2)]
    evaluator = {"type": "exact_match", "generate": {"do_sample": True, "num_return_sequences": 2}}

    def rows(middle):
        texts = ["y", f"start {'x' * 9000} {middle} {'x' * 9000} end"]
        return [{"prediction": texts, "references": ["y"], "image": images[index % 2]} for index in range(4)]

    for number in range(2):
        steps = [rows("one"), rows("two")]
        over_steps(tmp_path / f"sweep/{number}", evaluator | {"keep_columns": ["image"]}, steps, sweep="s")
    commands.run(["report", str(tmp_path / "sweep")])
    page = open_report(tmp_path / "sweep", "filter=changed")
    assert len(page.locator("#samples-0-qa").text_content()) < 40_000
    expect(page.locator("#subset")).to_contain_text(re.compile("keep only their two ends.*Pictures not shown: 2"))
    # The steps differ only in what was cut from the page.
    assert column(page, "samples", 5) == ["1 of 2"] * 4
    expect(page.locator("#answer")).to_contain_text(re.compile(r"start x+\s\[… [\d,]+ characters left out …\]\sx+ end"))
    page.select_option("#job", "1")
    expect(page.locator("#subset")).to_contain_text("This job's own report has its own.")


def test_it_opens_on_the_change_and_filters_to_what_broke_by_group(tmp_path, open_report):
    steps = [answered(*"nnnnnnyy" * 5), answered(*"yyyyyynn" * 5), answered(*"yyyyyyyn" * 5)]
    page = open_report(over_steps(tmp_path / "in/run", {"type": "exact_match", "group_by": "topic"}, steps))
    expect(page.locator("#changes tbody tr").first).to_contain_text(
        re.compile(r"0.2500.875\+0.625 \(\+0.\d+ to \+0.\d+\)better")
    )
    assert page.locator("#changes th").all_text_contents()[1:3] == ["step 0", "step 20"]
    page.select_option("#filter", "broken")
    assert column(page, "samples", 1) == ["7", "15", "23", "31", "39"]
    page.select_option("#step", "10")
    page.select_option("#group", "a")
    assert column(page, "samples", 1) == ["6", "14", "22", "30", "38"]
    assert [cell.split()[0] for cell in column(page, "groups", 3)] == ["0.750", "0.750"]
    page.select_option("#step", "20")
    page.select_option("#filter", "fixed")
    page.select_option("#since", "10")
    page.reload()
    assert column(page, "samples", 1) == ["6", "14", "22", "30", "38"]


def test_a_sweep_keeps_the_readers_place(tmp_path, open_report):
    for number, last in enumerate(("yyyn" * 15, "nyyn" * 15, "yynn" * 15)):
        overrides = [f"lr={number // 2}", f"seed={number}", f"note={'long' * 40}{number // 2}"]
        over_steps(
            tmp_path / f"sweep/{number}",
            {"type": "exact_match"},
            [answered(*"n" * 60), answered(*last)],
            overrides=overrides,
            sweep="s",
        )
    (killed := RunFolder(tmp_path / "sweep/2")).update_manifest(status="running")
    for name in ("results.json", "report.html"):
        (killed / name).unlink()
    commands.run(["report", str(tmp_path / "sweep")])
    page = open_report(tmp_path / "sweep")
    assert column(page, "settings", 5) == ["0.625 ± 0.177", ""]

    page.select_option("#filter", "wrong")
    page.locator("#samples tbody tr").nth(1).click()
    page.select_option("#job", "1")
    page.get_by_role("link", name="#2").click()
    expect(page.locator("h1 .pill")).to_have_text("killed")
    page.go_back()
    assert [page.input_value(f"#{control}") for control in ("job", "step", "filter")] == ["1", "10", "wrong"]
    assert column(page, "samples", 1)[:4] == ["0", "3", "4", "7"]
    expect(page.locator("#example h3")).to_contain_text("Example 7")

    page.locator("#samples tbody tr").first.focus()
    for key in ("Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#example h3")).to_contain_text("Example 3")
    page.select_option("#filter", "all")
    page.locator("#samples tbody tr").last.scroll_into_view_if_needed()
    page.click("#next")
    assert page.locator(".browser .scroll").evaluate("(list) => list.scrollTop") == 0
    page.set_viewport_size({"width": 640, "height": 700})
    page.locator("#samples tbody tr").nth(2).click()
    expect(page.locator("#example h3")).to_be_in_viewport()
    page.click("#close")

    curve = plot(page, "eval/qa/exact_match")
    curve.scroll_into_view_if_needed()
    curve.evaluate("(plot) => Plotly.Fx.hover(plot, {xval: 10})")
    expect(curve.locator(".hoverlayer")).to_contain_text(re.compile(r"0.750 \(0.\d+ to 0.\d+\) #0"))
    page.get_by_label("Show the curves of job 0").uncheck()
    curve.scroll_into_view_if_needed()
    assert not any(
        "#0" in "".join(labels or ()) for labels in curve.evaluate("(plot) => plot.data.map((trace) => trace.text)")
    )


def test_a_graded_score_is_filtered_by_its_own_steps_mean(tmp_path, open_report):
    def overlapping(*counts):
        return [{"prediction": " ".join("abcd"[:count]), "references": ["a b c d"]} for count in counts]

    page = open_report(
        over_steps(tmp_path / "in/run", {"type": "text_overlap"}, [overlapping(0, 0, 0), overlapping(2, 4, 3)])
    )
    page.select_option("#filter", "wrong")
    assert column(page, "samples", 1) == ["0"]


def test_many_classes_become_pairs_that_lead_to_their_samples_at_the_chosen_step(tmp_path, open_report):
    def shifted(by):
        return [{"label": at % 77, "prediction": (at % 77 + by * (at % 77 in (2, 10))) % 77} for at in range(160)]

    page = open_report(over_steps(tmp_path / "in/run", {"type": "classification"}, [shifted(1), shifted(5)]))
    assert column(page, "qa-per_class", 1)[:12] == list(map(str, range(12)))
    assert (column(page, "confused", 1), column(page, "confused", 2)) == (["2", "10"], ["7", "15"])
    page.select_option("#step", "0")
    assert column(page, "confused", 2) == ["3", "11"]
    page.locator("#confused tbody button").first.click()
    assert column(page, "samples", 1) == ["2", "79", "156"]


def test_nothing_is_dropped_without_a_word(tmp_path, open_report):
    long = [
        {"prediction": f"start {'x' * 3000} {word} {'x' * 3000} end", "references": ["y"], "truncated": 1}
        for word in ("one", "two")
    ]
    done = over_steps(tmp_path / "in/run", {"type": "exact_match"}, [long[:1] * 2, long])
    with (done / "metrics.jsonl").open("a") as stream:
        for step in range(12_000):
            print(
                json.dumps({"step": step, "train/loss": {4001: 99.0, 7003: float("nan")}.get(step, 1.0)}), file=stream
            )
    page = open_report(write_run_report(done).parent)
    assert 99 in plot(page, "train/loss").evaluate("(plot) => plot.data[0].y")
    expect(page.locator('[data-metric="train/loss"]')).to_contain_text(
        re.compile("not a finite number at step 7,003.* of 12,000 points")
    )
    expect(page.locator("#warnings")).to_contain_text("100% of the answers were cut off")
    assert re.fullmatch("start x+…x+ end", column(page, "samples", 3)[0])
    page.select_option("#filter", "changed")
    page.fill("#search", "two")
    assert column(page, "samples", 1) == ["1"]


def test_a_damaged_samples_file_costs_only_its_step(tmp_path):
    done = over_steps(tmp_path / "in/run", {"type": "exact_match"}, [answered("y", "n")] * 3)
    done.samples_path("qa", 20).write_text('{"index": 0, "pro')
    assert "Step 20 is left out: its file is damaged." in write_run_report(done).read_text()

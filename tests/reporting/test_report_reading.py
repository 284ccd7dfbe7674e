"""In a real browser, nothing in report.html misleads, is cut off, or is out of the keyboard's reach."""

import re

import pytest
from playwright.sync_api import expect

from tests.reporting.conftest import CLASSES, TOPICS
from tests.support.browser import column, plot, resize, texts_of

CUT_OFF = """() => {
  const tooWide = (node) => node.scrollWidth > node.clientWidth + 1;
  const boxes = [document.documentElement, ...document.querySelectorAll(".panel, #example .body, td, th")];
  return boxes.filter(tooWide).map((node) => `${node.tagName}: ${node.textContent.slice(0, 60)}`);
}"""


def focused(page, what):
    return page.evaluate(f"document.activeElement.{what}")


def count(page):
    return int(page.locator("#count").text_content().split()[-1])


def test_a_comparison_reads_from_an_earlier_step_to_a_later_one(every_kind, open_report):
    page = open_report(every_kind, "step=0")
    page.select_option("#filter", "broken")
    assert column(page, "samples", 1) == ["88", "89"]
    assert column(page, "samples", 3)[0] == "step 0yesstep 16no"
    assert page.locator("#since").bounding_box()["x"] < page.locator("#step").bounding_box()["x"]
    assert texts_of(page, "#controls label:has(#since, #step) > span") == ["from", "to"]
    assert texts_of(page, "#since option") == ["step 0", "step 8"]
    page.select_option("#since", "8")
    assert texts_of(page, "#step option") == ["step 16 (selected)"]


def test_an_old_address_with_its_steps_backwards_lists_the_same_rows(every_kind, open_report):
    page = open_report(every_kind, "step=0&filter=broken&since=16")
    assert count(page) == 60
    assert [page.input_value(f"#{name}") for name in ("filter", "since", "step")] == ["fixed", "0", "16"]
    page.select_option("#step", "8")
    assert (count(page), page.input_value("#filter")) == (30, "fixed")
    # Its search looked at step 0, where those rows said "no".
    assert count(open_report(every_kind, "step=0&filter=broken&since=16&search=no")) == 60
    assert count(open_report(every_kind, "step=16&filter=broken&since=0")) == 2


def test_the_panel_follows_the_filter_and_starts_each_example_at_its_top(every_kind, open_report):
    page = open_report(every_kind, "example=61")
    body = page.locator("#example .body")
    assert body.evaluate("(body) => { body.scrollTop = 400; return body.scrollTop }") == 400
    page.locator('#samples tr[data-index="62"]').click()
    expect(page.locator("#example h3")).to_have_text("Example 62")
    assert body.evaluate("(body) => body.scrollTop") == 0
    page.select_option("#filter", "right")
    expect(page.locator("#example h3")).to_have_text("Example 0")
    assert "example" not in page.url.partition("#")[2]


def test_every_confused_pair_can_be_reached_and_leads_to_its_samples(every_kind, open_report):
    page = open_report(every_kind, "evaluator=intents")
    pairs = list(zip(column(page, "confused", 1), column(page, "confused", 2), strict=True))
    assert len(set(pairs)) == 140
    page.locator("#confused tbody button").nth(pairs.index((CLASSES[62], CLASSES[64]))).press("Enter")
    assert column(page, "samples", 1) == ["216"]
    assert focused(page, "dataset.index") == "216"
    expect(page.locator("#samples tr.followed")).to_be_in_viewport()


def test_groups_have_curves_and_changes_and_keep_their_order(every_kind, open_report):
    page = open_report(every_kind, anew=True)
    # Each topic has nine rows. Six of them are fixed, and the last two topics each have one that breaks.
    assert [cell[:6] for cell in column(page, "groups", 5)] == ["+0.667"] * 8 + ["+0.556"] * 2
    assert re.fullmatch(r"\+0.667 \(\S+ to \S+\) \D+", column(page, "groups", 5)[0])
    assert page.locator("#groups .sparkline").last.get_attribute("aria-label") == "0.111, 0.333, 0.667"
    drawn = plot(page, "groups").evaluate("(plot) => plot.data.map((trace) => trace.y)")
    assert (drawn[0], drawn[-1]) == (pytest.approx([0, 3 / 9, 6 / 9]), pytest.approx([1 / 9, 3 / 9, 6 / 9]))
    for _ in range(2):
        page.locator("#groups th button").first.click()
    page.select_option("#step", "8")
    assert column(page, "groups", 1) == TOPICS[::-1]
    assert column(page, "groups", 5) == ["+0.222"] * 2 + ["+0.333"] * 8


def test_figures_keep_their_digits_and_a_trainers_own_are_curves(every_kind, open_report):
    page = open_report(every_kind)
    values = [0.00135, 0.0312, 0.25, 0.99996, 1, 0, 12.345, 50257.2, 3e-7]
    expected = ["0.00135", "0.0312", "0.250", "0.99996", "1.000", "0.000", "12.35", "50,257", "3.00e-7"]
    assert page.evaluate("(values) => values.map((value) => formatScore(value))", values) == expected
    assert page.evaluate("withInterval(1, range(1, 1)).node.textContent") == "1.000 (1.000 to 1.000)"
    assert plot(page, "train/rewards/margins").evaluate("(plot) => plot.data[0].y") == [n / 10 for n in range(1, 17)]
    legend = texts_of(page, '[data-metric="eval/answers/exact_match"] .legend li')
    assert legend == ["exact_match", "95% interval", "selected step"]

    # The keyboard reaches a curve's figures.
    page.locator("#more-training").press("Enter")
    page.locator('[data-metric="train/learning_rate"] summary').press("Enter")
    expect(page.locator('[data-metric="train/learning_rate"] tbody tr').first).to_have_text("10.00135")
    page.locator('[data-metric="eval/answers/exact_match"] summary').press("Enter")
    last_row = page.locator('[data-metric="eval/answers/exact_match"] tbody tr').last
    expect(last_row).to_have_text(re.compile(r"^160.667 \(0.5\d\d to 0.7\d\d\)$"))


def test_all_changes_are_in_sight_and_the_overrides_take_one_line(every_kind, open_report):
    page = open_report(every_kind)
    assert len(column(page, "changes", 1)) >= 17
    frame = page.locator(".frame:has(#changes)")
    assert frame.evaluate("(frame) => frame.scrollHeight - frame.clientHeight") == 0
    assert page.locator("header").bounding_box()["height"] < 100
    page.get_by_text("and 9 more").click()
    expect(page.locator("#overrides li")).to_have_count(12)


def test_a_shared_address_opens_at_its_sample_and_the_controls_stay_put(every_kind, open_report):
    page = open_report(every_kind, "evaluator=answers&example=73", anew=True)
    for part in ("#controls", '#samples tr.followed[data-index="73"]', "#example h3"):
        expect(page.locator(part)).to_be_in_viewport()
    page.select_option("#evaluator", "captions")  # Nothing follows its samples on the page.
    page.evaluate("scrollTo(0, 1e6)")
    page.focus("#search")
    before = page.locator("#search").bounding_box()
    page.keyboard.type("zz")
    expect(page.locator("#count")).to_have_text("No example matches")
    assert page.locator("#search").bounding_box() == before


def test_in_a_small_window_the_panel_holds_the_focus_and_gives_it_back(every_kind, open_report):
    page = open_report(every_kind)
    resize(page, 800, 650)
    panel = page.locator("#example")
    for leave in (lambda: page.keyboard.press("Escape"), lambda: page.locator("#close").press("Enter")):
        page.locator('#samples tr[data-index="20"]').press("Enter")
        expect(panel).to_be_in_viewport(ratio=1)
        for _ in range(3):
            page.keyboard.press("Tab")
            assert focused(page, "matches('#example *, body')")
        page.locator("#later").press("Enter")
        expect(page.locator("#example h3")).to_have_text("Example 21")
        leave()
        expect(panel).to_be_hidden()
        assert focused(page, "dataset.index") == "21"
        expect(page.locator('#samples tr[data-index="21"]')).to_be_in_viewport()
    page.get_by_role("button", name=TOPICS[3]).press("Enter")
    assert focused(page, "dataset.index") == "3"


@pytest.mark.parametrize(
    ("run", "address"),
    [("every_kind", "evaluator=answers"), ("every_kind", "evaluator=intents"), ("classifier_run", ""), ("sweep", "")],
)
def test_no_table_overflows_at_a_laptops_widths(run, address, request, open_report):
    page = open_report(request.getfixturevalue(run), address)
    page.evaluate("document.querySelector('figure details')?.setAttribute('open', '')")
    for width in (683, 900, 1024, 1366):
        resize(page, width)
        assert page.evaluate(CUT_OFF) == [], width
        # Only a table with many columns needs its cells stacked.
        expect(page.locator(".stacked :is(#changes, #confused, #intents-per_class)")).to_have_count(0)


def test_a_sweep_shows_every_jobs_warnings_and_how_each_ended(sweep, open_report):
    page = open_report(sweep)
    assert page.input_value("#job") == "0"
    assert [text.split("%")[0][-3:] + text[:3] for text in texts_of(page, "#warnings li")] == ["100#1:"] * 4
    endings = dict(zip(column(page, "jobs", 2), column(page, "jobs", 6), strict=True))
    assert endings == {"#0": "finished", "#1!": "finished", "#2": "pruned", "#3": "failed"}
    expect(page.locator("header")).to_contain_text("2 of 4 jobs finished · 1 pruned · 1 failed")
    expect(page.locator("pre.error")).to_contain_text("The loss is NaN at step 8.")
    loss = page.locator('[data-metric="train/loss"]')
    expect(loss).to_contain_text("#3: not a finite number at step 8")
    assert loss.locator(".legend li").all_text_contents() == ["#0", "#1", "#2", "#3"]
    assert [label[:23] for label in texts_of(page, "#job-legend li")] == [
        f"#{number} learning_rate=0.000{number + 1}" for number in range(4)
    ]

    page.click("#more-metrics")
    charts = page.locator("details[open] figure")
    expect(charts).to_have_count(4)
    page.get_by_label("Show the curves of job 1").uncheck()
    expect(charts).to_have_count(4)
    expect(charts.first).not_to_contain_text("#1")
    expect(open_report(sweep / "2").locator("header")).to_contain_text("Pruned at step 8. Job 0 was ahead.")


def test_step_0_does_not_flatten_a_curve_and_a_zoomed_axis_keeps_its_labels(benchmark_run, open_report):
    page = open_report(benchmark_run)
    start, *later = (event["eval/text/perplexity"] for event in benchmark_run.events())
    assert start > 10 * max(later)
    chart = plot(page, "eval/text/perplexity")
    bottom, top = chart.evaluate("(plot) => plot.layout.yaxis.range")
    assert bottom < min(later) < max(later) < top < bottom + 2 * (max(later) - min(later))
    page.locator('[data-metric="eval/text/perplexity"]').get_by_label("Show step 0").check()
    expect(chart.locator(".ytick").last).to_be_attached()
    assert 10 ** chart.evaluate("(plot) => plot.layout.yaxis.range[1]") > start
    chart.evaluate("(plot) => Plotly.relayout(plot, {'yaxis.range': [2.35, 2.45]})")
    expect(chart.locator(".ytick").nth(2)).to_be_attached()

"""A sweep over seeds, and its tables."""

import statistics

import pytest

from genexp.evaluation.base import Table
from genexp.reporting.listing import list_runs
from genexp.reporting.sweep import summarise_sweep
from genexp.reporting.tables import as_latex, as_markdown
from genexp.runs.added_scores import AddedScores
from tests.support.jobs import run, scoring_run


@pytest.mark.parametrize(("rival", "verdict"), [((1, 2), "size=a wins"), ((1, 9), "No winner: size=a is first")])
def test_seeds_are_one_setting_and_a_winner_must_clear_their_spread(tmp_path, rival, verdict):
    for size, counts in {"b": rival, "a": (6, 8)}.items():
        for seed, right in enumerate(counts):
            answers = ["yes"] * right + ["no"] * (10 - right)
            scoring_run(tmp_path / f"{size}{seed}", answers, overrides=[f"size={size}", f"seed={seed}"], sweep="it")
    summarise_sweep(tmp_path)
    markdown, deviation = (tmp_path / "summary.md").read_text(), f"{statistics.stdev([0.6, 0.8]):.4f}"
    assert f"| --- |\n| a | 2 | 0.7000 ± {deviation} |\n| b | 2 |" in markdown
    assert verdict in markdown
    assert f"\\midrule\na & 2 & 0.7000 $\\pm$ {deviation} \\\\\n" in (tmp_path / "summary.tex").read_text()


@pytest.mark.parametrize(("step", "caveats"), [(0, "1 of 2 seeds"), (5, "1 of 2 seeds, not at the selected step")])
def test_a_score_that_only_some_seeds_have_says_so(tmp_path, step, caveats):
    for seed in (1, 2):
        done = scoring_run(tmp_path / str(seed), ["yes", "no"], overrides=[f"seed={seed}"], sweep="it")
        done.update_manifest(select={"metric": "eval/qa/exact_match", "better": "higher"})
    later = AddedScores.of(done)
    later.path.mkdir()
    later.write_manifest(evaluators={"late": {"score": {"better": "higher"}}})
    later.append_event({"step": step, "eval/late/score": 0.25})
    summarise_sweep(tmp_path)
    assert f"| 0.2500 ({caveats}) |" in (tmp_path / "summary.md").read_text()


def test_cells_stay_text():
    table = Table(["a_b"], [["\\input{x} & 5% | <b>\n[y](z)"]])
    assert as_markdown(table).splitlines()[::2] == ["| a_b |", r"| \\input{x} \& 5% \| \<b\> \[y\](z) |"]
    assert as_latex(table, 1).splitlines()[2:5:2] == [
        r"a\_b \\",
        r"\textbackslash{}input\{x\} \& 5\% \textbar{} \textless{}b\textgreater{} {[}y](z) \\",
    ]


def test_a_seed_that_is_swept_through_vars_is_a_seed(tmp_path):
    for seed in (1, 2):
        done = scoring_run(tmp_path / str(seed), ["yes"], overrides=[f"vars.s={seed}", "seed=${vars.s}"], sweep="it")
        done.write_config(done.config() | {"seed": seed})
    summarise_sweep(tmp_path)
    assert "\n| 2 | 1.0000 ± 0.0000 |" in (tmp_path / "summary.md").read_text()


def test_a_job_that_was_resumed_for_longer_says_so(tmp_path):
    run(tmp_path, {"trainer": {"save_steps": 2}}, overrides=["trainer.max_steps=4", "seed=0"])
    longer = {"resume": "auto", "trainer": {"max_steps": 5}}
    done = run(tmp_path, longer, overrides=["launch.nproc=1", "trainer.max_steps=5"])
    assert done.manifest()["overrides"] == ["trainer.max_steps=5", "seed=0"]


def test_runs_names_the_setting_that_differs_within_a_list(tmp_path):
    for weight in (1, 9):
        done = scoring_run(tmp_path / str(weight), ["yes"])
        done.write_config(done.config() | {"data": {"mix": [{"path": "a.jsonl", "weight": weight}]}})
    columns, rows = list_runs(tmp_path)
    assert [row[columns.index("data.mix.0.weight")] for row in rows] == ["1", "9"]

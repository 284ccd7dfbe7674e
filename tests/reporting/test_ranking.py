"""A sweep over seeds, and its tables."""

import statistics

import pytest
import scipy.stats

from genexp.evaluation.base import Table
from genexp.reporting.compare import compare_runs
from genexp.reporting.listing import list_runs
from genexp.reporting.sweep import summarise_sweep
from genexp.reporting.tables import as_latex, as_markdown
from genexp.runs.added_scores import AddedScores
from tests.support.jobs import run, scoring_run


def sweep_of(folder, answers_by_size, mode="score"):
    """Each setting has a list of right (1) and wrong (0) answers for each seed. Returns summary.md."""
    for size, seeds in answers_by_size.items():
        for seed, answers in enumerate(seeds):
            overrides = [f"size={size}", f"seed={seed}"][: 1 + (len(seeds) > 1)]
            predictions = ["yes" if right else "no" for right in answers]
            done = scoring_run(folder / f"{size}{seed}", predictions, overrides=overrides, sweep="it")
            done.write_config(done.config() | {"mode": mode})
    summarise_sweep(folder)
    return (folder / "summary.md").read_text()


def first(right, rows=40):
    return [1] * right + [0] * (rows - right)


@pytest.mark.parametrize(("rival", "verdict"), [((4, 8), "size=a wins"), ((4, 36), "No winner: size=a is first")])
def test_seeds_are_one_setting_and_a_winner_must_clear_their_spread(tmp_path, rival, verdict):
    markdown = sweep_of(tmp_path, {"b": list(map(first, rival)), "a": [first(26), first(30)]}, mode="train")
    deviation = f"{statistics.stdev([0.65, 0.75]):.4f}"
    assert f"| --- |\n| a | 2 | 0.7000 ± {deviation} \\[0." in markdown
    assert verdict in markdown
    assert f"\\midrule\na & 2 & 0.7000 $\\pm$ {deviation} {{[}}0." in (tmp_path / "summary.tex").read_text()
    (comparison,) = compare_runs([tmp_path], None)
    assert (comparison["b"]["seeds"], comparison["metrics"]["exact_match"]["b"]) == (2, 0.7)
    assert (comparison["metrics"]["exact_match"]["verdict"] == "B is better") == ("wins" in verdict)


def test_seeds_that_agree_do_not_make_one_row_a_win(tmp_path):
    markdown = sweep_of(tmp_path, {"a": [first(21)] * 2, "b": [first(20)] * 2}, mode="train")
    assert "No winner: size=a is first" in markdown


def test_a_tie_is_called_a_tie(tmp_path):
    assert "No winner: size=a and size=b tie, at 0.5." in sweep_of(tmp_path, {"a": [first(20)], "b": [first(20)[::-1]]})
    assert compare_runs([tmp_path], None)[0]["metrics"]["exact_match"]["verdict"] == "tie"


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_only_training_needs_more_seeds_for_a_winner(tmp_path, mode):
    markdown = sweep_of(tmp_path, {"a": [first(30)], "b": [first(10)]}, mode)
    assert ("size=a wins" in markdown, "Sweep over" in markdown) == (mode == "eval", mode == "train")
    verdict = compare_runs([tmp_path], None)[0]["metrics"]["exact_match"]["verdict"]
    assert verdict == ("B is better" if mode == "eval" else "B leads on one seed")
    assert "These 40 rows can detect a difference of 0.2" in markdown
    assert "A difference of 0.01 needs about " in markdown


def test_the_table_has_intervals_and_rows_and_marks_a_score_with_a_warning(tmp_path):
    for name, truncated in (("whole", 0), ("cut", 1)):
        rows = [{"prediction": "no", "references": ["yes"], "truncated": truncated}] * 6
        evaluator = {"type": "exact_match", "data": {"rows": rows}}
        run(tmp_path / name, {"mode": "score", "eval": {"qa": evaluator}}, overrides=[f"kind={name}"], sweep="it")
    summarise_sweep(tmp_path)
    high = scipy.stats.binomtest(0, 6).proportion_ci(method="wilson").high
    markdown, latex = (tmp_path / "summary.md").read_text(), (tmp_path / "summary.tex").read_text()
    assert f"| whole | 1 | 0.0000 \\[0.0000, {high:.4f}\\] n=6 |" in markdown
    assert f"| cut | 1 | 0.0000 \\[0.0000, {high:.4f}\\] n=6 † |" in markdown
    assert "† kind=cut: eval.qa: 100% of the answers were cut off" in markdown
    assert latex.count("\\dag{}") == 2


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
    assert "\n| 2 | 1.0000 ± 0.0000 n=1 |" in (tmp_path / "summary.md").read_text()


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

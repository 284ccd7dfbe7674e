"""What the console says of the scores: is it working?"""

import math

import pytest
import torch

from genexp.codecs.kinds import make_codec
from genexp.core.errors import GenexpError
from genexp.data.spec import DataSpec
from genexp.evaluation.metric import Metric
from genexp.evaluation.presentation import Presentation
from genexp.evaluation.result import Result
from genexp.evaluation.selection import Objective, Selection
from genexp.models.tiny import tiny_config, tiny_tokenizer
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from genexp.runs.manifest import start_manifest
from genexp.tracking import console
from genexp.tracking.recorder import RunRecorder
from genexp.training.dataset import prepare_dataset
from tests.support.jobs import TINY_JOB
from tests.support.models import causal_model, evaluated

CONFIG = parse_config(TINY_JOB)
SUBJECTS = {f"mmlu_subject_{number}/acc": 0.1 for number in range(57)}


def result(scores, headlines=(), **figures):
    metrics = {"n": 50, "seconds": 1.0, **figures}
    for name, value in scores.items():
        metrics |= {name: value, f"{name}_ci_low": value - 0.05, f"{name}_ci_high": value + 0.05}
    declared = dict.fromkeys(scores, Metric("higher")) | dict.fromkeys(figures, Metric())
    presentation = Presentation(headlines=headlines)
    return Result(metrics=metrics, samples=[], tables={}, path="", declared=declared, presentation=presentation)


@pytest.fixture
def new_recorder(tmp_path):
    """Each call stands for a new process on the same run."""
    folder = RunFolder(tmp_path)
    start_manifest(folder, CONFIG)
    folder.update_manifest(world_size=1, fingerprints={})
    return lambda: RunRecorder(CONFIG, folder, torch.device("cpu"), end_rank=pytest.fail)


def test_a_line_has_the_headline_its_interval_and_its_change_also_after_a_resume(new_recorder, capsys):
    new_recorder().record(0, {"qa": result({"exact_match": 0.25, "token_f1": 0.5})})
    new_recorder().record(5, {"qa": result({"exact_match": 0.5, "token_f1": 0.5})})
    new_recorder().record(10, {"qa": result({"exact_match": 0.125, "token_f1": 0.5})})
    new_recorder().record(15, {"qa": result({"exact_match": math.nan})})
    *lines, diverged = capsys.readouterr().out.splitlines()
    assert lines == [
        "step 0: qa: exact_match 0.2500 [0.2000 to 0.3000] (50 rows, 1.0 s)",
        "step 5: qa: exact_match 0.5000 [0.4500 to 0.5500], +0.2500 from step 0 (50 rows, 1.0 s)",
        "step 10: qa: exact_match 0.1250 [0.0750 to 0.1750], -0.1250 from step 0 (50 rows, 1.0 s)",
    ]
    assert "exact_match nan" in diverged
    assert "from step" not in diverged


@pytest.mark.parametrize(
    ("scores", "headlines", "shown"),
    [
        ({"mmlu_stem/acc": 0.2, "mmlu/acc": 0.3, **SUBJECTS}, ("mmlu/",), "mmlu/acc 0.3000 [0.2500 to 0.3500] (50"),
        (
            {"a/acc": 0.2, "a/acc_norm": 0.3, "b/acc": 0.4},
            ("a/", "b/"),
            "a/acc 0.2000 [0.1500 to 0.2500]; b/acc 0.4000 [0.3500 to 0.4500] (50",
        ),
        (SUBJECTS, ("a_tag/",), "57 tasks with no overall score (50"),
    ],
)
def test_a_group_is_shown_by_its_own_score_and_never_by_a_subtasks(new_recorder, capsys, scores, headlines, shown):
    new_recorder().record(0, {"bench": result(scores, headlines)})
    assert capsys.readouterr().out.startswith(f"step 0: bench: {shown}")


def test_the_selected_metric_comes_first(new_recorder, capsys):
    recorder = new_recorder()
    recorder.declare([], Objective("qa", "token_f1", "higher"))
    recorder.record(0, {"qa": result({"exact_match": 0.25, "token_f1": 0.5})})
    assert "qa: token_f1 0.5000 [0.4500 to 0.5500]; exact_match 0.2500" in capsys.readouterr().out


def test_the_last_table_fits_a_screen_and_has_every_evaluator(new_recorder, capsys, monkeypatch):
    monkeypatch.setattr(console, "width", lambda: 80)
    results = {
        "bench": result({**SUBJECTS, "mmlu/acc": 0.3}, ("mmlu/",)),
        "many": result({f"score_{number}": 0.5 for number in range(40)}),
        "qa": result({"exact_match": 0.25, "macro/exact_match": 0.5, "by/maths/exact_match": 0.5}, truncated=0.0),
    }
    recorder = new_recorder()
    recorder.record(0, results)
    recorder.record(4, results | {"qa": result({"exact_match": 0.75, "macro/exact_match": 0.5}, truncated=0.0)})
    capsys.readouterr()
    recorder.finish({"step": 4}, Selection(None, CONFIG.early_stopping))
    printed = capsys.readouterr().out
    rows = {line.split()[0]: line.split()[1:] for line in printed.splitlines() if line.strip()}
    assert len(printed.splitlines()) <= 24
    assert max(map(len, printed.splitlines())) <= 80
    assert rows["qa/exact_match"] == ["0.2500", "0.7500", "0.7000", "to", "0.8000", "50"]
    assert {"bench/mmlu/acc", "many/score_0", "qa/macro/exact_match", "qa/truncated"} <= rows.keys()
    assert "subject" not in printed
    assert "by/" not in printed
    assert "more metrics" in printed


def test_a_warning_repeats_only_when_it_gets_much_worse(new_recorder, caplog):
    recorder = new_recorder()
    for step, share in enumerate([0.05, 0.17, 0.2, 0.12, 0.83, 0.9, 0.17]):
        recorder.record(step, {"qa": result({"exact_match": 0.5}, truncated=share)})
    first, second = caplog.messages
    assert first.startswith("eval.qa: 17% of the answers were cut off")
    assert second.startswith("Worse at step 4, up from 17%: eval.qa: 83% of the answers were cut off")


@pytest.mark.parametrize("too_long", ["skip", "truncate"])
def test_rows_over_the_users_own_limit_are_not_blamed_on_the_model(too_long, caplog):
    rows = [{"q": "q" * length, "a": "a"} for length in (3, 40)]
    data = {"rows": rows, "prompt": "q", "target": "a", "max_length": 16, "too_long": too_long}
    prepare_dataset(DataSpec(**data), make_codec("causal", tiny_config(), tiny_tokenizer()))
    evaluated(causal_model(), {"type": "perplexity", "data": data})
    assert caplog.text.count("fit `max_length` (16 tokens)") == 2
    assert "the model" not in caplog.text


def test_nor_are_they_when_no_row_is_left():
    data = {"rows": [{"q": "q" * 40, "a": "a"}], "prompt": "q", "target": "a", "max_length": 16, "too_long": "skip"}
    with pytest.raises(GenexpError, match=r"all 1 rows don't fit `max_length` \(16 tokens\)"):
        evaluated(causal_model(), {"type": "perplexity", "data": data})

"""An evaluator owns its warnings and how its samples are shown, and the report needs none of its code for that."""

from dataclasses import dataclass

from genexp import GenerationEvaluator, Metric, Presentation, Sum
from tests.support.jobs import run

DATA = {"rows": [{"prediction": text, "references": ["a"]} for text in ("a", "", "", "b")]}


@dataclass(frozen=True, kw_only=True)
class Blank(GenerationEvaluator):
    reduce = {"blank": Sum()}
    metrics = {"blank": Metric("lower", mean_of="blank")}
    presentation = Presentation(alerts={"blank": "of the answers are blank."}, details={"why": "the cause"})

    def score(self, example, prediction):
        return {"blank": int(not prediction.text), "why": "nothing was written"}


def unparsed(prediction, references, row):
    return {"unparsed": 1, "ceiling": 0.5, "unknown_tokens": 7}


def shown(folder, evaluator):
    """Return the run's metrics, and its log and its report as text."""
    done = run(folder, {"mode": "score", "eval": {"it": evaluator | {"data": DATA}}})
    return done.results()["metrics"], (done / "logs/rank0.log").read_text(), (done / "report.html").read_text()


def test_a_plugins_warning_and_details_reach_the_log_and_the_report(tmp_path):
    _, log, report = shown(tmp_path, {"_target_": f"{__name__}.Blank"})
    for text in (log, report):
        assert "eval.it: 50% of the answers are blank." in text
    assert '{"the cause":"nothing was written"}' in report


def test_a_metric_sets_off_no_warning_by_its_name_alone(tmp_path):
    metrics, log, report = shown(tmp_path, {"type": "function", "function": f"{__name__}.unparsed"})
    assert [metrics[f"eval/it/{name}"] for name in ("unparsed", "ceiling", "unknown_tokens")] == [1, 0.5, 7]
    assert "WARNING" not in log
    assert '"warnings":[]' in report

"""`type: function` with `pass_at`."""

import itertools
import random
import statistics

import pytest

from genexp.core.errors import GenexpError
from genexp.runs.config import parse_config
from tests.support.models import evaluated


def passes(prediction, references, row):
    return prediction == "ok"


def sampled(rows, function=passes, **options):
    data = {"rows": [{"prediction": texts, "topic": "a/b"[: 1 + 2 * (at % 2)]} for at, texts in enumerate(rows)]}
    generate = {"do_sample": True, "num_return_sequences": len(rows[0])}
    return {"type": "function", "function": function, "data": data, "generate": generate, **options}


@pytest.mark.parametrize("seed", range(3))
def test_it_is_the_share_of_all_subsets_of_k_samples_with_one_that_passes(seed):
    generator = random.Random(seed)
    rows = [generator.choices(["ok", "no"], [generator.random(), 1], k=6) for _ in range(12)]
    result = evaluated(None, sampled(rows, pass_at=[1, 3, 6], group_by="topic"))
    for k in (1, 3, 6):
        by_row = [statistics.fmean("ok" in subset for subset in itertools.combinations(row, k)) for row in rows]
        name = f"passes/pass@{k}"
        assert [sample[name] for sample in result.samples] == pytest.approx(by_row)
        assert result.metrics[name] == pytest.approx(statistics.fmean(by_row))
        assert result.metrics[f"by/a/{name}"] == pytest.approx(statistics.fmean(by_row[::2]))
        assert result.metrics[f"{name}_ci_low"] < result.metrics[name] <= result.metrics[f"{name}_ci_high"]
    assert result.metrics["passes/pass@1"] == pytest.approx(result.metrics["passes"])


def test_only_full_marks_pass_and_only_metrics_to_raise_have_it(caplog):
    def tests_passed(text, references, row):
        return {"tests": float(text), "letters": len(text)}

    rows, keys = [["0.5", "0.9"], ["1", "0.5"]], {"tests": "higher", "letters": "lower"}
    metrics = evaluated(None, sampled(rows, tests_passed, pass_at=[2], keys=keys)).metrics
    assert (metrics["tests"], metrics["tests/pass@2"], "letters/pass@2" in metrics) == (0.725, 0.5, False)
    assert caplog.text.count("only 1 counts as passed") == 1
    with pytest.raises(GenexpError, match="row 1: tests_passed gave 3 for 'letters', and `pass_at` needs true or"):
        evaluated(None, sampled(rows, tests_passed, pass_at=[2]))


@pytest.mark.parametrize("options", [{"pass_at": [3]}, {"pass_at": [0]}, {"pass_at": [1], "better": "lower"}])
def test_a_k_that_cannot_be_estimated_is_refused(options):
    with pytest.raises(GenexpError, match="eval.tested.pass_at: "):
        evaluated(None, sampled([["ok", "no"]], **options))


@pytest.mark.parametrize("prefix", ["", "macro/", "by/a/", "by/a/b/"])
def test_select_can_name_it(prefix):
    values = {"mode": "score", "eval": {"code": sampled([["ok", "no"]], pass_at=[2], group_by="topic")}}
    objective = parse_config(values | {"select": f"code/{prefix}passes/pass@2"}).objective
    assert (objective.metric, objective.better) == (f"{prefix}passes/pass@2", "higher")
    with pytest.raises(GenexpError, match="select: unknown metric"):
        parse_config(values | {"select": f"code/{prefix}passes/pass@1"})

"""Scoring predictions that lie in a second file."""

import json

import pytest

import genexp
from tests.support.models import evaluated

ROWS = [{"id": f"q{number}", "answer": f"a{number}", "prediction": "stale"} for number in range(9)]


def score(tmp_path, saved, rows=ROWS, kind="exact_match", **data):
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    data = {"rows": rows, "target": "answer", "prediction_path": tmp_path / "saved.json", **data}
    metrics = genexp.evaluate(None, None, {"it": {"type": kind, "data": data}})
    return {key.removeprefix("eval/it/"): value for key, value in metrics.items()}


def test_rows_are_matched_by_id_in_any_order(tmp_path):
    saved = [{"id": row["id"], "prediction": row["answer"]} for row in reversed(ROWS)]
    assert score(tmp_path, saved)["exact_match"] == score(tmp_path, saved, shuffle=True, limit=4)["exact_match"] == 1


def test_an_index_counts_examples_as_a_runs_samples_do(tmp_path):
    chosen = {"shuffle": True, "limit": 5}
    evaluator = {"type": "exact_match", "data": {"rows": ROWS, "target": "answer", "prediction": "answer", **chosen}}
    assert score(tmp_path, evaluated(None, evaluator).samples, **chosen)["exact_match"] == 1


def test_coco_results_are_scored_in_place_of_the_references_of_the_same_name(tmp_path):
    rows = [{"image_id": number, "caption": f"a photo of thing {number}"} for number in range(4)]
    saved = [{"image_id": number, "caption": "zzz"} for number in (3, 1)]
    metrics = score(tmp_path, saved, rows, "captioning", target="caption")
    assert (metrics["n"], metrics["cider"], metrics["rouge_l"]) == (2, 0, 0)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (range(8), "has no prediction for this row"),
        (range(10), "id q9 is not in the data"),
        ([*range(9), 3], "a second prediction for id q3"),
    ],
)
def test_a_mismatch_is_named(tmp_path, ids, message):
    with pytest.raises(genexp.GenexpError, match=message):
        score(tmp_path, [{"id": f"q{number}", "prediction": "a"} for number in ids])


def test_a_choice_label_that_reads_two_ways_is_refused():
    def accuracy(label):
        rows = [{"choices": ["1", "2", "3"], "answer": "2", "prediction": [0, 0, 1]}]
        evaluator = {"type": "multiple_choice", "data": {"rows": rows, "label": label}}
        return genexp.evaluate(None, None, {"it": evaluator})["eval/it/accuracy"]

    with pytest.raises(genexp.GenexpError, match="one choice's text, and another's position"):
        accuracy("answer")
    assert (accuracy("{{ answer | int }}"), accuracy("{{ choices.index(answer) }}")) == (1, 0)


@pytest.mark.parametrize("prompt", [{"prompt": "Question {{id}}?"}, {}], ids=["with a prompt", "without"])
def test_an_index_into_rows_that_were_shuffled_otherwise_is_refused(tmp_path, prompt):
    data = {"rows": ROWS, "prompt": "Question {{id}}?", "target": "answer", "prediction": "answer", "shuffle": True}
    saved = evaluated(None, {"type": "exact_match", "data": data}).samples
    assert score(tmp_path, saved, shuffle=True, **prompt)["exact_match"] == 1
    with pytest.raises(genexp.GenexpError, match="answers another prompt than rows, row 1.*`shuffle`"):
        score(tmp_path, saved, **prompt)


def test_an_index_that_cannot_be_checked_is_warned_of(tmp_path, caplog):
    saved = [{"index": at, "prompt": f"Question {row['id']}?", "prediction": "a"} for at, row in enumerate(ROWS)]
    score(tmp_path, saved)
    assert not caplog.text
    score(tmp_path, saved, shuffle=True)
    assert "may answer another row" in caplog.text


def test_a_cell_that_all_rows_share_does_not_vouch_for_an_index(tmp_path, caplog):
    saved = [
        {"index": index, "prompt": f"In law, {row['id']}?", "references": [row["answer"]], "prediction": "a"}
        for index, row in enumerate(ROWS)
    ]
    score(tmp_path, saved, [row | {"topic": "law"} for row in ROWS], shuffle=True)
    assert "may answer another row" in caplog.text


def test_a_limit_does_not_hide_lines_that_are_out_of_step(tmp_path):
    (lines := tmp_path / "lines.txt").write_text("".join(f"{row['answer']}\n" for row in ROWS))
    assert score(tmp_path, [], prediction_path=lines, limit=4)["exact_match"] == 1
    with pytest.raises(genexp.GenexpError, match="line 9 is not in the data"):
        score(tmp_path, [], prediction_path=lines, limit=4, where="id != 'q0'")


def test_labels_that_may_count_from_one_are_warned_of(caplog):
    rows = [{"choices": list("wxyz"), "label": label, "prediction": 0} for label in (1, 2, 3)]
    evaluated(None, {"type": "multiple_choice", "data": {"rows": rows}})
    assert "none of these 3 is 0" in caplog.text


def test_scoring_samples_again_keeps_their_prompts():
    rows = [{"prompt": "Why?", "prediction": "a", "references": ["a"]}]
    assert evaluated(None, {"type": "exact_match", "data": {"rows": rows}}).samples[0]["prompt"] == "Why?"

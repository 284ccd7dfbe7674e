"""A row whose answer stands among the shots is not scored."""

import pytest

from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from tests.data.support import save, scored

ROWS = [{"id": name, "q": f"Legs on {name}?", "a": "6"} for name in ("an ant", "a hen", "a goat")]


def scored_examples(rows=ROWS, **spec):
    return list(iter_examples(DataSpec(rows=rows, **{"prompt": "Q: {{ q }}", "target": "a"} | spec), for_scoring=True))


@pytest.mark.parametrize("question", ["Legs on an ant?", "legs on  an ANT? "])
@pytest.mark.parametrize("options", [{}, {"chat": True, "instruction": "Count. "}, {"shuffle": True}])
def test_a_row_that_repeats_a_shot_from_another_file_is_left_out(tmp_path, caplog, question, options):
    shots = {"n": 1, "path": save(tmp_path / "shots.jsonl", [{"q": question, "a": "six"}])}
    examples = scored_examples(fewshot=shots, **options)
    assert sorted(example.row["id"] for example in examples) == ["a goat", "a hen"]
    assert [example.index for example in examples] == [0, 1]
    assert "1 rows ask the question of a `fewshot` example" in caplog.text


def test_so_is_a_second_copy_of_a_shot_in_its_own_file():
    assert [example.row["id"] for example in scored_examples([*ROWS, ROWS[0]], fewshot=1)] == ["a hen", "a goat"]
    with pytest.raises(GenexpError, match="every row asks the question of a shot"):
        scored_examples([ROWS[0]] * 2, fewshot=1)


def test_the_same_words_with_other_choices_or_another_image_are_another_question():
    rows = [{"q": "Which?", "a": "x", "options": list(options), "image": options} for options in ("xy", "xz", "yx")]
    assert [example.choices for example in scored_examples(rows, choices="options", fewshot=1)] == [("x", "z")]
    assert len(scored_examples(rows, image="image", fewshot=1)) == 2


@pytest.mark.parametrize("name", ["saved.jsonl", "saved.txt"])
def test_the_other_rows_keep_their_predictions(tmp_path, name):
    save(tmp_path / "saved.jsonl", [{"id": row["id"], "prediction": row["id"]} for row in ROWS])
    (tmp_path / "saved.txt").write_text("".join(f"{row['id']}\n" for row in ROWS))
    shots = {"n": 1, "path": save(tmp_path / "shots.jsonl", ROWS[:1])}
    examples = scored_examples(fewshot=shots, prediction="prediction", prediction_path=tmp_path / name)
    assert [example.prediction for example in examples] == ["a hen", "a goat"]


def test_an_evaluator_does_not_count_such_a_row(tmp_path):
    rows = [row | {"prediction": answer} for row, answer in zip(ROWS, "642", strict=True)]
    shots = {"n": 1, "path": save(tmp_path / "shots.jsonl", ROWS[:1])}
    metrics = scored("exact_match", rows=rows, prompt="q", target="a", fewshot=shots)
    assert (metrics["exact_match"], metrics["n"]) == (0, 2)

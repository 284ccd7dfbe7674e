"""Ordinary data whose score is easy to get wrong."""

import math
from dataclasses import dataclass

import datasets
import pytest
import torch
import transformers

import genexp
from genexp.models.tiny import tiny_config, tiny_tokenizer
from tests.support.jobs import TINY_JOB, run
from tests.support.models import causal_model, evaluated, generation_of, plain_generations, plain_nll, predictions


def scores(kind, rows, data=None, model=None, **options):
    source = {"rows": rows} if isinstance(rows, list) else {"path": rows}
    return evaluated(model, {"type": kind, "data": source | (data or {}), **options}).metrics


CAPTIONS = {
    "a.jpg": (["a red boat on a lake", "a small boat on calm water"], "a red boat on calm water"),
    "b.jpg": (["two goats on a hill", "goats graze on a slope"], "two goats graze on a hill"),
    "c.jpg": (["a kettle on a stove", "steam from a steel kettle"], "a steel kettle on a stove"),
}


@pytest.mark.parametrize("data", [{}, {"image": "image"}, {"limit": 2}, {"limit": 2, "shuffle": True}], ids=str)
def test_rows_that_share_an_image_are_one_example(data):
    grouped = [{"image": image, "references": texts, "prediction": own} for image, (texts, own) in CAPTIONS.items()]
    flat = [row | {"references": row["references"][position]} for position in (0, 1) for row in grouped]
    expected, found = (scores("captioning", rows, data) | {"seconds": 0} for rows in (grouped, flat))
    assert found == expected
    assert found["n"] == data.get("limit", 3)


def test_an_image_is_the_same_however_its_path_is_spelled():
    rows = [{"image": each, "references": "a boat", "prediction": "a"} for each in ("a.jpg", "./a.jpg", "b.jpg")]
    assert scores("captioning", rows)["n"] == 2


def test_two_predictions_for_one_image_are_refused():
    with pytest.raises(genexp.GenexpError, match="row 2: another prediction for the image"):
        scores("captioning", [{"image": "a.jpg", "references": "a", "prediction": each} for each in "ab"])


def always_second(names):
    model = transformers.GPT2ForSequenceClassification(tiny_config(pad_token_id=256, id2label=dict(enumerate(names))))
    model.score.register_forward_hook(lambda _, __, logits: torch.zeros_like(logits) + torch.tensor([0.0, 1.0]))
    return model


def labelled(folder, names, form="saved"):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [0, 0]}, features)
    path = folder / f"data.{form}"
    dataset.to_parquet(path) if form == "parquet" else dataset.save_to_disk(path)
    return path


@pytest.mark.parametrize("form", ["saved", "parquet"])
def test_classes_are_matched_by_name(tmp_path, form):
    path = labelled(tmp_path, ["positive", "negative"], form)
    assert scores("classification", path, model=always_second(["NEGATIVE", "POSITIVE"]))["accuracy"] == 1
    assert scores("classification", path, {"prediction": "{{ 'positive' }}"})["accuracy"] == 1
    assert scores("classification", path, {"prediction": "{{ 0 }}"})["accuracy"] == 1


def test_classes_with_other_names_go_by_position_with_a_warning(tmp_path, caplog):
    path = labelled(tmp_path, ["neg", "pos"])
    assert scores("classification", path, model=always_second(["NEGATIVE", "POSITIVE"]))["accuracy"] == 0
    assert "are taken for the model's" in caplog.text


def test_a_new_head_gets_the_datasets_names(tmp_path):
    done = run(
        tmp_path / "run", base=TINY_JOB | {"data": {"path": str(labelled(tmp_path, ["z", "y"])), "label": "label"}}
    )
    assert transformers.AutoConfig.from_pretrained(done / "model").id2label == {0: "z", 1: "y"}


def test_a_label_with_a_decimal_point_is_the_same_class(tmp_path):
    (tmp_path / "a.csv").write_text("label,prediction\n1.0,1\n0.0,0\n")
    assert scores("classification", tmp_path / "a.csv")["accuracy"] == 1


@pytest.mark.parametrize("keys", ["ABC", "123", [1, 2, 3]])
@pytest.mark.parametrize("layout", ["columns", "objects"])
def test_a_label_is_looked_up_in_the_rows_own_keys(keys, layout):
    texts = ["ice", "sand", "oak"]
    if layout == "columns":
        cell, field = {"text": texts, "label": list(keys)}, "{{ choices.text }}"
    else:
        cell = [{"text": text, "label": key} for text, key in zip(texts, keys, strict=True)]
        field = "{{ choices | map(attribute='text') }}"
    rows = [{"choices": cell, "label": key, "prediction": text} for key, text in zip(keys, texts, strict=True)]
    assert scores("multiple_choice", rows, {"choices": field})["accuracy"] == 1


def test_a_choice_in_a_conversation_is_scored_without_the_earlier_answers():
    turns = [("user", "Hi"), ("assistant", "Hello there"), ("user", "Pick")]
    messages = [{"role": role, "content": content} for role, content in turns]
    model, tokenizer = causal_model(), tiny_tokenizer()
    data = {"rows": [{"messages": messages, "choices": ["a", "bcd"], "label": 0}], "messages": "messages"}
    (row,) = evaluated(model, {"type": "multiple_choice", "data": data}).samples
    whole = [
        tokenizer.apply_chat_template([*messages, {"role": "assistant", "content": each}]) for each in ("a", "bcd")
    ]
    expected = [-plain_nll(model, each["input_ids"], scored) for each, scored in zip(whole, (3, 5), strict=True)]
    assert row["loglikelihoods"] == pytest.approx(expected, rel=1e-5)


def test_a_comma_after_a_number_is_not_part_of_it():
    rows = [{"references": "#### 1035", "prediction": "#### 1,035, so that is all"}]
    assert scores("exact_match", rows, extract="#### *(-?[0-9.,]+)", normalize="numeric")["exact_match"] == 1


@pytest.mark.parametrize(
    ("text", "unrelated"),
    [
        ("Мост открыли в 1998 году", "Кошка съела 1998 рыб"),
        ("桥在1998年开通", "猫吃了1998条鱼"),
        ("पुल 1998 में खुला था", "बिल्ली ने 1998 मछलियाँ खाईं"),
        ("افتتح الجسر عام 1998", "أكلت القطة 1998 سمكة"),
    ],
)
def test_rouge_reads_any_script(text, unrelated):
    same, other = (scores("text_overlap", [{"references": text, "prediction": each}]) for each in (text, unrelated))
    assert [same[name] for name in ("rouge1", "rouge2", "rouge_l")] == [1, 1, 1]
    assert (0 < other["rouge1"] < 0.3, other["rouge2"]) == (True, 0)


def test_a_question_with_no_answer_wants_an_empty_one():
    rows = [{"references": answers, "prediction": own} for answers, own in ((["red"], "red"), ([], "1820"), ([], " "))]
    metrics = scores("exact_match", rows, {"unanswerable": True}, normalize="squad")
    assert (metrics["exact_match"], metrics["token_f1"]) == pytest.approx((2 / 3, 2 / 3))


def test_a_compiled_model_is_evaluated():
    model = causal_model()
    result = evaluated(torch.compile(model, backend="eager"), generation_of(["abc", "de"], max_new_tokens=4))
    assert predictions(result) == plain_generations(model, ["abc", "de"], max_new_tokens=4)


def test_a_special_tokens_text_in_the_data_is_counted(tmp_path, caplog):
    rows = [{"text": "a<|endoftext|>b"}, {"text": "plain"}, {"text": "<|endoftext|>"}]
    scores("perplexity", rows[1:2], {"text": "{{text}}<|endoftext|>"}, causal_model())
    assert not caplog.text
    scores("perplexity", rows, model=causal_model())
    said = "2 rows hold a special token's text"
    assert said in caplog.text
    assert f"data: {said}" in (run(tmp_path, base=TINY_JOB | {"data": {"rows": rows}}) / "logs/rank0.log").read_text()


@dataclass(frozen=True, kw_only=True)
class Distinct(genexp.GenerationEvaluator):
    fragile: bool = False

    reduce = {"length": genexp.Sum(), "words": genexp.Count()}
    metrics = {"length": genexp.Metric(mean_of="length"), "distinct": genexp.Metric()}

    def score(self, example, prediction):
        return {"length": len(prediction.text), "words": prediction.text.split()}

    def compute(self, totals):
        if self.fragile and len(totals["words"]) < totals["n"]:
            raise ZeroDivisionError
        return {"distinct": len(totals["words"])}


@pytest.mark.parametrize(("fragile", "warning"), [(False, "has no interval for 'distinct'"), (True, "on a resample")])
def test_an_interval_that_fails_or_misleads_costs_only_itself(caplog, fragile, warning):
    metrics = evaluated(
        None, Distinct(data={"rows": [{"prediction": f"w{n}"} for n in range(30)]}, fragile=fragile)
    ).metrics
    assert metrics["distinct"] == 30
    assert ("distinct_ci_low" in metrics, metrics["length_ci_low"] < metrics["length"]) == (False, True)
    assert warning in caplog.text


def test_a_metric_can_do_without_an_interval(caplog):
    class Declared(Distinct):
        metrics = Distinct.metrics | {"distinct": genexp.Metric(interval=False)}

    metrics = evaluated(None, Declared(data={"rows": [{"prediction": f"w{n}"} for n in range(30)]})).metrics
    assert ("distinct_ci_low" in metrics, caplog.text) == (False, "")


def test_a_nan_prediction_is_an_empty_one():
    assert scores("exact_match", [{"references": "nan", "prediction": math.nan}])["exact_match"] == 0

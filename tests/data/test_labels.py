"""Which class a label means."""

import datasets
import pytest
import torch
import transformers
from sklearn.metrics import f1_score

from genexp.core.errors import GenexpError
from genexp.models.blueprint import DataLabels, open_model
from genexp.models.options import ModelSettings
from genexp.models.tiny import tiny_config, tiny_tokenizer
from genexp.runs.config import parse_config
from genexp.training.sequences import labels_in
from tests.data.support import scored


def always_first(classes):
    """Return a classifier that predicts its first class for any text."""
    config = tiny_config(pad_token_id=256, id2label=dict(enumerate(classes)))
    model = transformers.GPT2ForSequenceClassification(config)
    model.score.register_forward_hook(lambda _, __, logits: torch.zeros_like(logits) - torch.arange(len(classes)))
    return model


def rows_with(labels):
    return [{"text": "a", "label": label} for label in labels]


@pytest.mark.parametrize(
    ("labels", "classes"), [([100, 0, 50], "0 50 100"), ([0, 2], "0 2"), (["10", 9.0, 0, -1], "0 9 10")]
)
def test_the_classes_are_the_labels_that_occur(labels, classes):
    config = parse_config({"model": {"kind": "classifier"}, "data": {"rows": rows_with(labels)}})
    assert labels_in(config).names == classes.split()


@pytest.mark.parametrize("classes", [["1", "2"], ["1", "2", "3", "4", "5"], ["5", "other"]])
@pytest.mark.parametrize("label", [0, "0", 0.0])
def test_a_label_is_no_position_among_classes_that_are_numbers(classes, label):
    with pytest.raises(GenexpError, match="row 1: unknown label '0'.*model.labels"):
        scored("classification", always_first(classes), rows=rows_with([label]))


def test_a_label_is_a_position_among_classes_that_are_names():
    assert scored("classification", always_first(["no", "yes"]), rows=rows_with([0, "no", 1, 1]))["accuracy"] == 0.5


def test_a_class_that_training_skipped_is_scored_as_wrong(caplog):
    labels = [0, 1, 2, 50]
    metrics = scored("classification", always_first(["0", "50", "100"]), rows=rows_with(labels))
    assert metrics["accuracy"] == 0.25
    assert metrics["f1_macro"] == pytest.approx(f1_score(labels, [0] * 4, average="macro"))
    assert "no class for the labels ['1', '2'], so their 2 rows" in caplog.text


def test_a_datasets_numbers_are_positions_and_not_the_models_names(tmp_path, caplog):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["1 star", "2 stars"]))
    datasets.Dataset.from_list(rows_with([0, 1]), features).to_parquet(tmp_path / "a.parquet")
    assert scored("classification", always_first(["1", "2"]), path=tmp_path / "a.parquet")["accuracy"] == 0.5
    assert "are taken for the model's" in caplog.text


def test_a_head_for_other_numbers_gets_the_datas_classes(tmp_path):
    always_first(["1", "2"]).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    blueprint = open_model(ModelSettings(name=str(tmp_path)), DataLabels(["0", "1"], several=False))
    assert blueprint.codec.classes == ["0", "1"]

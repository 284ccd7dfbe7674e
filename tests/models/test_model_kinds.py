"""Each kind of model, trained and evaluated on one process and under FSDP."""

import pytest
import torch
import transformers as tf
from PIL import Image
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from genexp.core.errors import GenexpError
from genexp.models.tiny import tiny_tokenizer
from tests.support.jobs import EVALUATORS, SHARDED, TINY_JOB, run
from tests.support.models import lively, plain_generations, seq2seq_model
from tests.support.vision import VISION_MODELS, captioned_images, save_vision_model, wordpiece_tokenizer
from tests.support.weights import curve, losses, sampled


def on_one_and_two(folder, job, *layers):
    """Two runs at the same global batch, whose losses must agree."""
    one = run(folder / "one", *layers, {"trainer": {"per_device_train_batch_size": 4}}, base=job)
    two = run(folder / "two", *layers, SHARDED, {"trainer": {"per_device_train_batch_size": 2}}, base=job, ranks=2)
    assert two.results()["sharded"]
    assert losses(two) == pytest.approx(losses(one), rel=2e-4)
    return one, two


def test_an_encoder_decoder(tmp_path):
    for each in (seq2seq_model(), tiny_tokenizer()):
        each.save_pretrained(tmp_path / "t5")
    one, two = on_one_and_two(tmp_path, TINY_JOB, EVALUATORS, {"model": {"name": str(tmp_path / "t5")}})
    model, tokenizer = tf.AutoModelForSeq2SeqLM.from_pretrained(two / "model"), tiny_tokenizer()
    rows = two.samples("dates", 4)
    assert sampled(two, "dates", 4) == plain_generations(model, [row["prompt"] for row in rows], max_new_tokens=12)
    assert sampled(one, "dates", 0) == sampled(two, "dates", 0)
    inputs = tokenizer(rows[0]["prompt"], text_target=rows[0]["references"][0], return_tensors="pt")
    assert two.samples("heldout", 4)[0]["nll"] == pytest.approx(10 * model(**inputs).loss.item(), rel=1e-5)


def plain_caption(folder, name, path):
    model, image = tf.AutoModelForImageTextToText.from_pretrained(folder), Image.open(path)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    if name == "llava":
        inputs = tf.AutoProcessor.from_pretrained(folder)(images=image, text="<image>", return_tensors="pt")
    else:
        inputs = tf.AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
    if name == "git":
        inputs["input_ids"] = torch.tensor([[tokenizer.cls_token_id]])
    output = model.generate(**inputs, max_new_tokens=6)[0]
    return tokenizer.decode(output[inputs["input_ids"].shape[1] if name == "llava" else 1 :], skip_special_tokens=True)


@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_vision_language_model(tmp_path, name):
    data = {"rows": captioned_images(tmp_path, 5)}
    evaluators = {
        "captions": {"type": "captioning", "data": data, "generate": {"max_new_tokens": 6}},
        "heldout": {"type": "perplexity", "data": data | {"image": "image", "target": "captions"}},
    }
    job = TINY_JOB | {
        "model": {"name": str(save_vision_model(name, tmp_path / name))},
        "data": data,
        "eval": evaluators,
    }
    one, two = on_one_and_two(tmp_path, job, {"trainer": {"learning_rate": 1e-3}})
    assert sampled(one, "captions", 0) == sampled(two, "captions", 0)
    assert len(set(sampled(one, "captions", 0))) > 1, "the model must depend on its image"
    assert sampled(two, "captions", 4) == [plain_caption(two / "model", name, row["image"]) for row in data["rows"]]
    assert curve(two, "heldout/loss") == pytest.approx(curve(one, "heldout/loss"), rel=2e-4)
    assert curve(two, "heldout/loss")[4] < curve(two, "heldout/loss")[0]


@pytest.mark.parametrize("weights", ["gathered", "sharded"])
def test_a_rank_with_no_image_does_not_hang(tmp_path, weights):
    (pictured,) = captioned_images(tmp_path, 1)
    rows = [{"image": pictured["image"] if number == 0 else None, "q": "what", "a": "cat"} for number in range(4)]
    data = {"rows": rows, "image": "image", "prompt": "q", "target": "a"}
    short = {"generate": {"max_new_tokens": 4}}
    evaluators = {
        "mixed": {"type": "exact_match", "data": data, **short},
        "single": {"type": "captioning", "data": {"rows": [pictured]}, **short},
    }
    job = TINY_JOB | {
        "model": {"name": str(save_vision_model("llava", tmp_path / "m"))},
        "data": data,
        "eval": evaluators,
    }
    one, two = on_one_and_two(tmp_path, job, {"fsdp": {"eval_weights": weights}})
    for name in evaluators:
        assert sampled(one, name, 4) == sampled(two, name, 4)


def test_a_bad_image_is_named_before_step_1(tmp_path):
    rows = captioned_images(tmp_path, 3)
    job = TINY_JOB | {"model": {"name": str(save_vision_model("git", tmp_path / "m"))}, "data": {"rows": rows}}
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:200])
    with pytest.raises(GenexpError, match=r"row 3: the image .*2.png is corrupt"):
        run(tmp_path / "a", base=job)
    (tmp_path / "1.png").unlink()
    with pytest.raises(GenexpError, match=r"eval.c: rows, row 2: the image .*1.png is missing"):
        run(tmp_path / "b", {"mode": "eval", "eval": {"c": {"type": "captioning", "data": {"rows": rows}}}}, base=job)


@pytest.mark.parametrize(
    "labels",
    [["cat", "dog", "eel"], [0, 2, 1], [["cat"], ["cat", "dog"], ["eel"], []]],
    ids=["names", "numbers", "multi_label"],
)
def test_a_classifier(tmp_path, labels):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = tf.BertConfig(vocab_size=57, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    tokenizer = wordpiece_tokenizer()
    for each in (lively(tf.BertModel(config)), tokenizer):
        each.save_pretrained(tmp_path / "bert")
    rows = [{"text": "abcd"[n % len(labels)] * (1 + n), "label": labels[n % len(labels)]} for n in range(11)]
    job = TINY_JOB | {"model": {"name": str(tmp_path / "bert")}, "data": {"rows": rows}}
    _, two = on_one_and_two(tmp_path, job, {"eval": {"c": {"type": "classification", "data": {"rows": rows}}}})

    model = tf.AutoModelForSequenceClassification.from_pretrained(two / "model")
    logits = torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in rows])
    names = list(model.config.id2label.values())
    if isinstance(labels[0], list):
        truth, chosen = MultiLabelBinarizer(classes=names).fit_transform([row["label"] for row in rows]), logits > 0
    else:
        truth, chosen = [str(row["label"]) for row in rows], [names[each] for each in logits.argmax(1)]
        assert sampled(two, "c", 4) == chosen
    assert curve(two, "c/f1_macro")[4] == pytest.approx(f1_score(truth, chosen, average="macro", zero_division=0))


def test_remote_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    from genexp.models.blueprint import open_model
    from genexp.models.options import ModelSettings

    monkeypatch.setattr("builtins.input", lambda _: "y")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(GenexpError, match="model.trust_remote_code=true"):
        open_model(ModelSettings(name=str(tmp_path)))
    assert not (tmp_path / "ran").exists()

"""Each kind of model, trained and evaluated on one process and under FSDP."""

import pytest
import torch
import transformers as tf
from PIL import Image
from scipy import stats
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer
from torch.distributed.fsdp import FSDPModule

from genexp.codecs.kinds import codec_for
from genexp.core.errors import GenexpError
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from genexp.models.blueprint import open_model
from genexp.models.options import ModelSettings
from genexp.models.tiny import tiny_tokenizer
from genexp.training.sequences import training_sequences
from tests.support.jobs import EVALUATORS, SHARDED, TINY_JOB, run
from tests.support.models import causal_model, evaluated, lively, plain_generations, seq2seq_model
from tests.support.templates import assistant, user
from tests.support.vision import VISION_MODELS, captioned_images, save_vision_model, wordpiece_tokenizer
from tests.support.weights import curve, losses, sampled


def on_one_and_two(folder, job, *layers, before=None):
    """Two runs at the same global batch, whose losses must agree."""
    one = run(folder / "one", *layers, {"trainer": {"per_device_train_batch_size": 4}}, base=job)
    two = run(
        folder / "two",
        *layers,
        SHARDED,
        {"trainer": {"per_device_train_batch_size": 2}},
        base=job,
        ranks=2,
        before=before,
    )
    assert two.results()["sharded"]
    assert losses(two) == pytest.approx(losses(one), rel=2e-4)
    return one, two


def test_an_encoder_decoder(tmp_path):
    for part in (seq2seq_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "t5")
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
@pytest.mark.reference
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


def as_in_torch_2_11():
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        del FSDPModule.set_reduce_scatter_unused_params


@pytest.mark.parametrize(("weights", "before"), [("gathered", None), ("sharded", as_in_torch_2_11)])
def test_a_rank_with_no_image_does_not_hang(tmp_path, weights, before):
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
    one, two = on_one_and_two(tmp_path, job, {"fsdp": {"eval_weights": weights}}, before=before)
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


def save_bert(folder):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = tf.BertConfig(vocab_size=57, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    tokenizer = wordpiece_tokenizer()
    for part in (lively(tf.BertModel(config)), tokenizer):
        part.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(
    "labels",
    [["cat", "dog", "eel"], [0, 2, 1], [["cat"], ["cat", "dog"], ["eel"], []]],
    ids=["names", "numbers", "multi_label"],
)
def test_a_classifier(tmp_path, labels):
    tokenizer = save_bert(tmp_path / "bert")
    rows = [{"text": "abcd"[n % len(labels)] * (1 + n), "label": labels[n % len(labels)]} for n in range(11)]
    job = TINY_JOB | {"model": {"name": str(tmp_path / "bert")}, "data": {"rows": rows}}
    _, two = on_one_and_two(tmp_path, job, {"eval": {"c": {"type": "classification", "data": {"rows": rows}}}})

    model = tf.AutoModelForSequenceClassification.from_pretrained(two / "model")
    logits = torch.cat([model(**tokenizer(row["text"], return_tensors="pt")).logits for row in rows])
    names = list(model.config.id2label.values())
    if isinstance(labels[0], list):
        truth, chosen = MultiLabelBinarizer(classes=names).fit_transform([row["label"] for row in rows]), logits > 0
    else:
        truth, chosen = [str(row["label"]) for row in rows], [names[index] for index in logits.argmax(1)]
        assert sampled(two, "c", 4) == chosen
    assert curve(two, "c/f1_macro")[4] == pytest.approx(f1_score(truth, chosen, average="macro", zero_division=0))


def test_remote_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(GenexpError, match="model.trust_remote_code=true"):
        open_model(ModelSettings(name=str(tmp_path)))
    assert not (tmp_path / "ran").exists()


def test_scores_get_a_regression_head(tmp_path):
    tokenizer = save_bert(tmp_path / "bert")
    rows = [{"text": "abcd"[n % 4] * (1 + n), "label": [4.8, 2.25, 0.2, 4.8][n % 4]} for n in range(8)]
    job = TINY_JOB | {"model": {"name": str(tmp_path / "bert")}, "data": {"rows": rows}}
    _, two = on_one_and_two(tmp_path, job, {"eval": {"r": {"type": "regression", "data": {"rows": rows}}}})
    model = tf.AutoModelForSequenceClassification.from_pretrained(two / "model")
    given = [model(**tokenizer(row["text"], return_tensors="pt")).logits.item() for row in rows]
    truth = [row["label"] for row in rows]
    squared = sum((a - b) ** 2 for a, b in zip(given, truth, strict=True)) / len(rows)
    expected = stats.pearsonr(given, truth)[0], stats.spearmanr(given, truth)[0], squared
    assert [curve(two, f"r/{name}")[4] for name in ("pearson", "spearman", "mse")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("labels", "classes", "count"), [([0, 1, -1, 2], ["0", "1", "2"], 3), ([-1, 1] * 2, ["-1", "1"], 4)]
)
def test_minus_one_is_no_class_unless_it_is_one_of_a_pair(tmp_path, labels, classes, count):
    save_bert(tmp_path / "bert")
    data = {"rows": [{"text": "a", "label": label} for label in labels]}
    job = TINY_JOB | {"model": {"name": str(tmp_path / "bert")}, "data": data}
    done = run(tmp_path / "run", {"eval": {"c": {"type": "classification", "data": data}}}, base=job)
    assert list(tf.AutoConfig.from_pretrained(done / "model").id2label.values()) == classes
    assert (done.results()["train_rows"], curve(done, "c/n")[4]) == (count, count)


def multilingual(kind):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *"abcdef"]
    if kind == "nllb":
        tokenizer = tf.NllbTokenizer(vocab={piece: token_id for token_id, piece in enumerate(pieces)}, merges=[])
        return lively(tf.M2M100ForConditionalGeneration(tf.M2M100Config(vocab_size=len(tokenizer), **sizes))), tokenizer
    tokenizer = tf.MBartTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    return lively(tf.MBartForConditionalGeneration(tf.MBartConfig(vocab_size=len(tokenizer), **sizes))), tokenizer


@pytest.mark.parametrize(
    ("kind", "source", "target", "start"),
    [("nllb", "deu_Latn", "fra_Latn", "forced_bos_token_id"), ("mbart", "de_DE", "fr_XX", "decoder_start_token_id")],
)
def test_a_multilingual_model_is_scored_on_its_training_labels_and_starts_in_its_language(kind, source, target, start):
    model, tokenizer = multilingual(kind)
    data = {"rows": [{"q": "abc", "a": "fed"}], "prompt": "q", "target": "a"}
    with pytest.raises(GenexpError, match="eval.tested.data.target_language: a multilingual model needs this"):
        evaluated(model, {"type": "perplexity", "data": data}, tokenizer)
    data |= {"source_language": source, "target_language": target}
    loss = evaluated(model, {"type": "perplexity", "data": data}, tokenizer).metrics["loss"]
    (sample,) = evaluated(
        model, {"type": "exact_match", "data": data, "generate": {"max_new_tokens": 6}}, tokenizer
    ).samples
    (sequence,) = training_sequences(DataSpec(**data), codec_for(model, tokenizer))

    tokenizer.src_lang, tokenizer.tgt_lang = source, target
    inputs = tokenizer("abc", text_target="fed", return_tensors="pt")
    assert (sequence.ids.tolist(), sequence.labels.tolist()) == (
        inputs.input_ids[0].tolist(),
        inputs.labels[0].tolist(),
    )
    assert loss == pytest.approx(model(**inputs).loss.item(), rel=1e-5)
    output = model.generate(inputs.input_ids, max_new_tokens=6, **{start: tokenizer.convert_tokens_to_ids(target)})
    assert sample["prediction"] == tokenizer.decode(output[0], skip_special_tokens=True)


def test_unknown_tokens_are_counted(caplog):
    model, tokenizer = multilingual("mbart")
    data = {"rows": [{"q": "abc", "a": "a 河"}], "prompt": "q", "target": "a", "target_language": "zh_CN"}
    assert evaluated(model, {"type": "perplexity", "data": data}, tokenizer).metrics["unknown_tokens"] == 1
    assert "1 rows have text that the tokenizer can't spell" in caplog.text


def test_an_unknown_token_that_the_template_writes_is_not_counted(caplog):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"unk_token": "<|stop|>"})
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    data = {"rows": [{"messages": [user("Which?"), assistant("河")]}], "messages": "messages"}
    result = evaluated(causal_model(vocab_size=len(tokenizer)), {"type": "perplexity", "data": data}, tokenizer)
    assert "unknown_tokens" not in result.metrics
    assert "can't spell" not in caplog.text


@pytest.mark.slow
def test_a_space_that_ends_the_prompt_gives_training_and_scoring_the_same_tokens(caplog):
    tokenizer = tf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = causal_model(vocab_size=len(tokenizer))
    for ending, whole in ((" ", tokenizer.encode("Sky: blue")), ("\n\n", [*tokenizer.encode("Sky:\n\n"), 17585])):
        data = {"rows": [{"q": "Sky:" + ending, "a": "blue"}], "prompt": "q", "target": "a", "separator": ""}
        codec = codec_for(model, tokenizer)
        (example,), (sequence,) = iter_examples(DataSpec(**data)), training_sequences(DataSpec(**data), codec)
        assert sequence.ids[:-1].tolist() == codec.pair(example, "blue").ids.tolist() == whole
        assert codec.prompt(example).ids.tolist() == whole[:-1]
        evaluated(model, {"type": "perplexity", "data": data}, tokenizer)
    assert caplog.text.count("1 rows have a prompt that ends in a space") == 1


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["column", "parts", "tags"])
def test_images_inside_a_conversation(tmp_path, layout):
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    codec = open_model(ModelSettings(name=name, processor={"do_image_splitting": False})).codec
    paths = [row["image"] for row in captioned_images(tmp_path, 2)]

    def asking(image, text):
        return user([{"type": "image", **({"image": image} if image else {})}, {"type": "text", "text": text}])

    def conversation(first, second):
        return [first, assistant("Red."), second, assistant("Blue.")]

    row = {
        "column": {"messages": conversation(asking(None, "One?"), asking(None, "Two?")), "images": paths},
        "parts": {"messages": conversation(asking(paths[0], "One?"), asking(paths[1], "Two?"))},
        "tags": {"messages": conversation(user("<image>\nOne?"), user("<image>\nTwo?")), "image": paths},
    }[layout]
    sequences = list(training_sequences(DataSpec(rows=[row]), codec))
    inputs = [codec.training_inputs([sequence]) for sequence in sequences]
    trained = [codec.tokenizer.decode(batch["labels"][batch["labels"] >= 0]) for batch in inputs]
    assert trained == [" Red.<end_of_utterance>", " Blue.<end_of_utterance>"]

    plain = conversation(asking(paths[0], "One?"), asking(paths[1], "Two?"))
    plain = [
        turn if turn["role"] == "user" else assistant([{"type": "text", "text": turn["content"]}]) for turn in plain
    ]
    expected = codec.processor.apply_chat_template(plain, tokenize=True, return_dict=True, return_tensors="pt")
    assert torch.equal(inputs[1]["input_ids"], expected["input_ids"][:, :-1])
    assert torch.equal(inputs[1]["pixel_values"], expected["pixel_values"])
    with pytest.raises(GenexpError, match="a place for 2 images, and the row has 1"):
        list(
            training_sequences(DataSpec(rows=[{"messages": plain[:2] + conversation(asking(None, "x"), 0)[:2]}]), codec)
        )


@pytest.mark.slow
def test_rows_with_and_without_an_image_mix_and_no_image_vanishes(tmp_path):
    codec = open_model(ModelSettings(name="HuggingFaceTB/SmolVLM-256M-Instruct")).codec
    first, second = (row["image"] for row in captioned_images(tmp_path, 2))

    def images(*rows):
        rows = [{"messages": [user(question), assistant("Red.")], **more} for question, more in rows]
        return [sequence.image and str(sequence.image) for sequence in training_sequences(DataSpec(rows=rows), codec)]

    assert images(("<image>\nWhat?", {"image": first}), ("Blood?", {})) == [first, None]
    with pytest.raises(GenexpError, match="has an <image> tag and no image"):
        images(("<image>\nWhat?", {"img": first}))
    with pytest.raises(GenexpError, match="the image column has another"):
        images(([{"type": "image", "image": first}], {"images": [second]}))

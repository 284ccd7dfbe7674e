"""What the model reads, and which tokens carry loss."""

import pytest
import tokenizers
import transformers

import genexp
from genexp.codecs.kinds import codec_for
from genexp.core.requests import IGNORED_LABEL
from genexp.data.loading import iter_examples
from genexp.data.spec import DataSpec
from genexp.models.tiny import tiny_tokenizer
from genexp.training.dataset import Collator, prepare_dataset
from genexp.training.sequences import training_sequences
from tests.support.models import (
    EOS,
    causal_model,
    evaluated,
    generation_of,
    plain_generations,
    plain_nll,
    predictions,
    seq2seq_model,
    texts,
)

PROMPTS = texts([3, 17, 1, 40, 8])
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Say Hello"},
    {"role": "assistant", "content": "Fine"},
]


def chat_tokenizer():
    """Like Llama's: both the template and the tokenizer add a BOS, and a turn ends with another token than EOS."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<eot>"]})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = (
        "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}<eot>\n{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    return tokenizer


def with_loss(sequence, tokenizer):
    return tokenizer.decode(sequence.labels[sequence.labels != IGNORED_LABEL])


@pytest.mark.parametrize("build", [causal_model, seq2seq_model])
def test_a_prediction_is_the_new_text_whatever_the_references_and_batch(build):
    model, config = build(), generation_of(PROMPTS, max_new_tokens=9)
    expected = plain_generations(model, PROMPTS, max_new_tokens=9)
    assert predictions(evaluated(model, config)) == expected
    for row, text in zip(config["data"]["rows"], expected, strict=True):
        row["answer"] = ["something much longer than before", text]
    result = evaluated(model, config | {"batch_size": 1})
    assert predictions(result) == expected
    assert result.metrics["exact_match"] == 1


@pytest.mark.parametrize("side", ["left", "right"])
def test_the_tokenizer_is_left_as_it_was(side):
    tokenizer = tiny_tokenizer()
    tokenizer.padding_side = side
    evaluated(causal_model("bloom"), generation_of(PROMPTS, max_new_tokens=2), tokenizer)
    assert (tokenizer.padding_side, tokenizer.pad_token) == (side, None)


def test_a_stop_string_in_the_prompt_stops_nothing():
    model, prompts = causal_model("bloom"), ["one\n", "two\n\n"]
    whole = plain_generations(model, prompts, max_new_tokens=6)
    assert predictions(evaluated(model, generation_of(prompts, max_new_tokens=6, stop="\n" + whole[0][0]))) == whole


def test_only_the_target_and_the_real_eos_carry_loss_when_pad_is_eos():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    codec = codec_for(causal_model(), tokenizer)
    spec = DataSpec(rows=[{"q": "ab", "a": "c"}, {"q": "d", "a": "efgh"}], prompt="q", target="a")
    batch = Collator(codec)(list(prepare_dataset(spec, codec).rows))
    no = IGNORED_LABEL
    assert batch["input_ids"][0].tolist() == [*tokenizer.encode("ab c"), EOS, EOS, EOS]
    assert batch["labels"].tolist() == [
        [no, no, *tokenizer.encode(" c"), EOS, no, no],
        [no, *tokenizer.encode(" efgh"), EOS],
    ]


@pytest.mark.parametrize(
    ("packing", "expected"), [(True, ["abc$de", "fghijk", "l$m$"]), (False, ["abc$", "defghi", "jkl$", "m$"])]
)
def test_plain_text_loses_no_token(packing, expected):
    codec = codec_for(causal_model(), tiny_tokenizer())
    spec = DataSpec(rows=[{"text": text} for text in ("abc", "defghijkl", "m")], max_length=6, packing=packing)
    blocks = [
        codec.tokenizer.decode(each.ids).replace("<|endoftext|>", "$") for each in training_sequences(spec, codec)
    ]
    assert blocks == expected


def test_a_long_prompt_keeps_its_end_and_is_counted(caplog):
    model, prompts = causal_model(), texts([400, 10])
    result = evaluated(model, generation_of(prompts, max_new_tokens=6))
    assert predictions(result) == plain_generations(model, [prompts[0][-250:], prompts[1]], max_new_tokens=6)
    assert result.metrics["too_long"] == 1
    assert "1 rows were cut to fit the model; the first is rows, row 1" in caplog.text


def test_a_long_prompt_can_be_refused():
    config = generation_of(texts([10, 400]), max_new_tokens=6)
    config["data"]["too_long"] = "error"
    with pytest.raises(genexp.GenexpError, match="row 2: 400 tokens, and 250 fit"):
        evaluated(causal_model(), config)


def test_long_training_rows_are_counted_and_keep_their_target():
    codec = codec_for(causal_model(), tiny_tokenizer())
    spec = DataSpec(rows=[{"q": "q" * 300, "a": "yes"}, {"q": "q", "a": "no"}], prompt="q", target="a")
    assert prepare_dataset(spec, codec).counts == {"train_rows": 2, "train_too_long": 1}
    cut = next(training_sequences(spec, codec))
    assert (len(cut.ids), with_loss(cut, codec.tokenizer)) == (256, " yes<|endoftext|>")


def test_perplexity_of_a_target_scores_only_its_tokens():
    model, encode = causal_model(), tiny_tokenizer().encode
    data = {"rows": [{"q": "a question", "a": "answer"}], "prompt": "q", "target": "a"}
    metrics = evaluated(model, {"type": "perplexity", "data": data}).metrics
    assert metrics["tokens"] == 7
    assert metrics["loss"] == pytest.approx(plain_nll(model, encode("a question answer"), 7) / 7, rel=1e-5)


def test_chat_has_one_bos_and_loss_on_assistant_turns_only():
    tokenizer = chat_tokenizer()
    codec = codec_for(causal_model(vocab_size=len(tokenizer)), tokenizer)
    spec = DataSpec(rows=[{"messages": CONVERSATION}], messages="messages")
    (training,), prompt = training_sequences(spec, codec), codec.prompt(next(iter_examples(spec)))
    expected = tokenizer.apply_chat_template(CONVERSATION[:-1], add_generation_prompt=True)["input_ids"]
    assert prompt.ids.tolist() == expected == training.ids[: len(expected)].tolist()
    assert training.ids.tolist().count(tokenizer.bos_token_id) == 1
    assert with_loss(training, tokenizer) == "Hello<eot>Fine<eot>"


def test_the_chat_template_never_applies_unasked():
    tokenizer = chat_tokenizer()
    codec = codec_for(causal_model(vocab_size=len(tokenizer)), tokenizer)
    prompts = [
        tokenizer.decode(codec.prompt(next(iter_examples(DataSpec(rows=[{"q": "Hi"}], prompt="q", chat=chat)))).ids)
        for chat in (False, True)
    ]
    assert prompts == ["<s>Hi", "<s>[user]Hi<eot>\n[assistant]"]


@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_chat_generation_stops_at_the_end_of_turn(architecture):
    tokenizer = chat_tokenizer()
    model = causal_model(architecture, vocab_size=len(tokenizer), tie_word_embeddings=False)
    inputs = tokenizer.apply_chat_template(CONVERSATION[:-1], add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :].tolist()
    end = next(position for position in range(2, 8) if new[position] not in new[:position])
    # The model now says <eot> where it said that token.
    head = model.get_output_embeddings().weight.data
    end_of_turn = tokenizer.convert_tokens_to_ids("<eot>")
    head[[end_of_turn, new[end]]] = head[[new[end], end_of_turn]]
    data = {"rows": [{"messages": CONVERSATION}], "messages": "messages"}
    result = evaluated(model, {"type": "exact_match", "data": data, "generate": {"max_new_tokens": 8}}, tokenizer)
    assert predictions(result) == [tokenizer.decode(new[:end], skip_special_tokens=True)]
    assert result.metrics["truncated"] == 0


@pytest.mark.slow
def test_a_real_chat_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    codec = codec_for(causal_model("llama", vocab_size=len(tokenizer)), tokenizer)
    (training,) = training_sequences(DataSpec(rows=[{"messages": CONVERSATION}], messages="messages"), codec)
    assert training.ids.tolist() == tokenizer.apply_chat_template(CONVERSATION)["input_ids"][:-1]
    assert with_loss(training, tokenizer) == "Hello<|im_end|>Fine<|im_end|>"


@pytest.mark.parametrize("options", [{}, {"split_special_tokens": True}])
def test_tokens_are_the_tokenizers_own_whatever_it_was_asked_before(options):
    tokenizer, text = tiny_tokenizer(pad_token="<|endoftext|>", **options), "é <|endoftext|> b"
    codec, expected = codec_for(causal_model(), tokenizer), tokenizer(text).input_ids
    assert codec.tokenize(text) == expected
    tokenizer(text, truncation=True, padding="max_length", max_length=2)
    assert codec.tokenize(text) == expected

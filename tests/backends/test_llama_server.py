"""A tiny Llama on llama.cpp's real server, against the same weights in this process."""

import pytest
import torch

from genexp.core.errors import GenexpError
from genexp.models.tiny import tiny_tokenizer
from tests.support.harness import assert_as_lm_eval, by_lm_eval, write_rows, write_task
from tests.support.models import evaluated, generation_of, perplexity_of, plain_generations, predictions, texts
from tests.support.servers import CHATML, letter_model, llama_server, reciting_model, served, write_gguf
from tests.support.templates import FOLDER, assistant, tool, user
from tests.support.vision import captioned_images

KEY = "sk-" + "z9Y8x7W6" * 4
PROMPTS = texts(range(3, 9))
ROWS = [{"question": text, "answer": text[::-1]} for text in PROMPTS]


@pytest.fixture(scope="module")
def model():
    return letter_model()


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    with llama_server(
        write_gguf(model, tmp_path_factory.mktemp("llama") / "tiny.gguf"), "tiny", "--api-key", KEY
    ) as url:
        yield url


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def test_texts_are_continued_as_by_transformers_and_cut_at_any_stop_string(model, url):
    whole = plain_generations(model, PROMPTS, max_new_tokens=12)
    assert predictions(served(url, generation_of(PROMPTS, max_new_tokens=12))) == whole
    stop = whole[0][5]
    result = served(url, generation_of(PROMPTS, max_new_tokens=12, stop=["1", "2", "3", "4", stop]))
    assert predictions(result) == [text.partition(stop)[0] for text in whole]
    assert [sample["truncated"] for sample in result.samples] == [stop not in text for text in whole]


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("exact_match", {"chat": True, "system": "Be brief.", "template_args": {"mood": "calm"}}),
        ("text_overlap", {"chat": True, "fewshot": 2}),
        ("exact_match", {"fewshot": 2, "instruction": "Reverse: "}),
    ],
)
def test_answers_and_scores_are_the_local_models(model, url, kind, data):
    data = {"rows": ROWS, "prompt": "question", "target": "answer", **data}
    evaluator = {"type": kind, "data": data, "generate": {"max_new_tokens": 8}}
    local, remote = evaluated(model, evaluator, tiny_tokenizer(chat_template=CHATML)), served(url, evaluator)
    assert remote.samples == local.samples
    assert len(set(predictions(local))) > 1
    assert {name: remote.metrics[name] for name in local.declared} == {
        name: local.metrics[name] for name in local.declared
    }
    assert remote.metrics["failed"] == 0


@pytest.mark.parametrize(
    ("template", "written"),
    [
        ("qwen3", '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "lamp", "arguments": {"lit": true}}\n</tool_call>'),
        # Only the server's parser can read this one.
        (
            "qwen3_6",
            "Hm.\n</think>\n\n"
            "<tool_call>\n<function=lamp>\n<parameter=lit>\ntrue\n</parameter>\n</function>\n</tool_call>",
        ),
    ],
    ids=["json", "markup"],
)
def test_a_conversation_with_tools_comes_back_with_reasoning_and_calls(tmp_path, template, written):
    earlier = [
        user("Time?"),
        assistant(tool_calls=[{"name": "clock", "arguments": {}}]),
        {"role": "tool", "content": "9"},
    ]
    calls = [{"name": "lamp", "arguments": {"lit": True}}]
    rows = [{"messages": [*earlier, assistant(tool_calls=calls)], "tools": [tool("lamp", lit="boolean")]}]
    data = {"rows": rows, "messages": "messages", "tools": "tools"}
    source = (FOLDER / f"{template}.jinja").read_text()
    with llama_server(write_gguf(reciting_model(), tmp_path / "tiny.gguf", source, [written])) as url:
        (sample,) = served(url, {"type": "tool_calls", "data": data, "generate": {"stop": "\n"}}).samples
    assert [sample[name] for name in ("reasoning", "predicted_calls", "call_accuracy")] == ["Hm.", calls, 1]


def test_samples_follow_the_models_distribution_and_the_seed(model, url):
    def samples(seed, **options):
        evaluator = generation_of(["abc"], max_new_tokens=1, do_sample=True, num_return_sequences=60, **options)
        return served(url, evaluator, seed=seed).samples[0]["predictions"]

    tokenizer = tiny_tokenizer()
    with torch.no_grad():
        logits = model(tokenizer("abc", return_tensors="pt").input_ids).logits[0, -1]
    likeliest_two = {tokenizer.decode(token) for token in logits.topk(2).indices}
    first = samples(1, top_k=2, temperature=3)
    assert set(first) == likeliest_two
    assert first == samples(1, top_k=2, temperature=3) != samples(2, top_k=2, temperature=3)
    # The server's own default, a `min_p` of 0.05, would rule these out.
    unlikely = {tokenizer.decode(token) for token in torch.where(logits < logits.max() - 3)[0]}
    assert unlikely & set(samples(1, temperature=10))


def test_a_row_that_is_too_long_fails_and_is_not_wrong(model, url):
    evaluator = generation_of(["abc", "x" * 3000], max_new_tokens=4)
    evaluator["data"]["rows"][0]["answer"] = plain_generations(model, ["abc"], max_new_tokens=4)[0]
    result = served(url, evaluator)
    assert [result.metrics[name] for name in ("exact_match", "failed", "n")] == [1, 0.5, 2]
    assert "context" in result.samples[1]["error"]


@pytest.mark.parametrize(
    ("evaluator", "settings", "message"),
    [
        (generation_of(["a"]), {"name": "tinny"}, "model.name: .* unknown model 'tinny'. Did you mean 'tiny'"),
        (generation_of(["a"]), {"api_key": "not-the-key"}, "model.api_key: .*401"),
        (generation_of(["a"], repetition_penalty=1.2), {}, "eval.tested.generate.repetition_penalty: is 1.2"),
        (generation_of(["a"], num_beams=2), {}, "eval.tested.generate.num_beams: is 2"),
        (perplexity_of(["abc"]), {}, "eval.tested: needs log-likelihoods"),
    ],
)
def test_what_it_would_get_wrong_is_refused_before_starting(url, evaluator, settings, message):
    with pytest.raises(GenexpError, match=message):
        served(url, evaluator, **settings)


def test_images_are_refused_for_a_text_model(url, tmp_path):
    with pytest.raises(GenexpError, match="eval.tested.data.image: the server refuses"):
        served(url, {"type": "captioning", "data": {"rows": captioned_images(tmp_path, 1)}}, retries=0)


@pytest.mark.reference
@pytest.mark.parametrize("chat", [False, True])
def test_a_generating_task_scores_as_in_lm_eval(model, url, tmp_path, chat):
    files = dict.fromkeys(("train", "test"), write_rows(tmp_path / "rows.jsonl", ROWS))
    task = {"output_type": "generate_until", "doc_to_text": "{{question}}:", "doc_to_target": "answer"}
    task |= {"training_split": "train", "test_split": "test", "metric_list": [{"metric": "exact_match"}]}
    write_task(tmp_path, "mirror", files, generation_kwargs={"until": ["e"], "max_gen_toks": 8}, **task)
    evaluator = {"type": "lm_eval", "tasks": ["mirror"], "include_path": str(tmp_path), "num_fewshot": 2, "chat": chat}
    expected = by_lm_eval(model, tiny_tokenizer(chat_template=CHATML), evaluator)
    result = served(url, evaluator)
    assert predictions(result) == [document["resps"][0][0] for document in expected["samples"]["mirror"]]
    if not chat:  # A served chat's `prompt` has the messages, and not the template's text.
        assert_as_lm_eval(result.metrics, result.samples, expected)

"""Log-likelihoods from a server.

No server that runs on a CPU returns a prompt's log-probabilities. So a mock answers as vLLM's source says that its
/completions does, with a real tiny model behind it.
"""

from contextlib import contextmanager

import pytest
import torch

from genexp.core.errors import GenexpError
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.session import Session
from genexp.evaluators.restoring import restore_task, with_answers
from genexp.models.tiny import NAME, tiny_model, tiny_tokenizer
from tests.support.harness import assert_as_lm_eval, by_lm_eval, write_rows, write_task
from tests.support.models import evaluated, lively, perplexity_of, plain_nll, texts
from tests.support.servers import mock_server, served

MODEL, TOKENIZER = lively(tiny_model()), tiny_tokenizer()
ROWS = [{"q": text, "choices": ["ab", "cde", "f"], "label": len(text) % 3} for text in texts(range(2, 8))]


@contextmanager
def like_vllm(fails_on="?", encode=TOKENIZER.encode, **listed):
    @torch.no_grad()
    def reply(body):
        if not body.get("echo"):
            return "OK"
        ids = encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        if fails_on in TOKENIZER.decode(ids) or len(ids) + 1 > listed.get("max_model_len", 1000):
            return 400
        table = MODEL(torch.tensor([ids])).logits[0].log_softmax(dim=-1)
        following = [*ids[1:], int(table[-1].argmax())]
        own = [float(row[token]) for row, token in zip(table, following, strict=True)]
        top = [{"own": logprob, "best": float(row.max())} for logprob, row in zip(own, table, strict=True)]
        return {"text": "", "logprobs": {"token_logprobs": [None, *own], "top_logprobs": [None, *top]}}

    with mock_server(reply, trial=reply, models=[{"id": "tiny", "owned_by": "vllm", **listed}]) as server:
        yield server


def test_perplexity_is_the_models_and_leaves_out_a_text_that_fails():
    documents = texts([5, 30])
    with like_vllm() as server:
        metrics = served(server.url, perplexity_of([*documents, "what?"]), tokenizer=NAME).metrics
    nll = sum(plain_nll(MODEL, [256, *TOKENIZER.encode(text)], len(text)) for text in documents)
    assert (metrics["loss"], metrics["tokens"], metrics["failed"]) == (pytest.approx(nll / 35), 35, 1 / 3)


def test_windows_fit_the_servers_context():
    with like_vllm(max_model_len=64) as server:
        metrics = served(server.url, perplexity_of(texts([200])), tokenizer=NAME).metrics
    assert (metrics["tokens"], metrics["failed"]) == (200, 0)


@pytest.mark.parametrize("chat", [False, True])
def test_choices_are_scored_as_by_the_local_model(chat, request):
    evaluator = {"type": "multiple_choice", "data": {"rows": ROWS, "prompt": "q", "chat": chat}}
    with like_vllm() as server:
        for _ in range(2):
            result = served(server.url, evaluator, tokenizer=NAME, cache_id=request.node.name)
    assert sum(isinstance(body["prompt"], list) for body in server.asked) == 3 * len(ROWS) + 2  # and a probe each time
    for ours, local in zip(result.samples, evaluated(MODEL, evaluator).samples, strict=True):
        assert ours["loglikelihoods"] == pytest.approx(local["loglikelihoods"], rel=1e-5)


@pytest.mark.parametrize("kind", ["multiple_choice", "perplexity"])
def test_samples_with_a_failed_row_can_be_rescored(kind):
    rows = [{"q": "what?", "choices": ["ab", "cde"], "label": 0}, *ROWS]
    config = {"type": kind, "data": {"rows": rows, "prompt" if kind == "multiple_choice" else "text": "q"}}
    with like_vllm() as server:
        first = served(server.url, config, tokenizer=NAME)
    task = restore_task("again", build_evaluators({"again": config})["again"], first.samples, had_model=True)
    again = Session([with_answers(task, first.samples)], None).evaluate(step=0).results["again"]
    assert again.samples == first.samples
    assert again.metrics["failed"] == 1 / 7


@pytest.mark.parametrize(
    ("options", "tokenizer", "message"),
    [
        ({"encode": lambda text: TOKENIZER.encode(text)[::-1]}, NAME, "doesn't score the token ids of generated:gpt2"),
        ({}, "/no/such/folder", "needs the model's tokenizer .* Set model.tokenizer"),
    ],
)
def test_the_tokenizer_must_be_the_servers(options, tokenizer, message):
    with like_vllm(**options) as server, pytest.raises(GenexpError, match=message):
        served(server.url, perplexity_of(["abc"]), tokenizer=tokenizer)


@pytest.mark.reference
def test_lm_evals_choices_are_scored_as_by_lm_eval_and_a_failed_task_has_no_score(tmp_path):
    task = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    task |= {"test_split": "test", "metric_list": [{"metric": "acc"}]}
    files = {"test": write_rows(tmp_path / "rows.jsonl", ROWS)}
    write_task(tmp_path, "pick", files, doc_to_text="{{q}}:", **task)
    write_task(tmp_path, "ask", files, doc_to_text="{{q}}?", **task)
    evaluator = {"type": "lm_eval", "tasks": ["pick"], "include_path": str(tmp_path)}
    with like_vllm() as server:
        result = served(server.url, evaluator | {"tasks": ["pick", "ask"]}, tokenizer=NAME)
    answered = [sample for sample in result.samples if sample["task"] == "pick"]
    assert_as_lm_eval(result.metrics, answered, by_lm_eval(MODEL, TOKENIZER, evaluator))
    assert (result.metrics["failed"], str(result.metrics["ask/acc"])) == (0.5, "nan")

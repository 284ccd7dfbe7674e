"""Whole runs of a model behind a server: refusals, secrets, kept replies, and comparisons with rows that failed."""

import json
import os
import signal
import threading

import pytest
import torch

from genexp.core.errors import GenexpError
from genexp.core.secrets import redact_override
from genexp.models.tiny import tiny_tokenizer
from genexp.reporting.compare import compare_runs
from genexp.reporting.ranking import rank
from genexp.reporting.summary import summarise
from genexp.reporting.verdict import verdict_of
from genexp.runs.config import parse_config
from genexp.runs.resume import relocated
from tests.support.commands import command, started
from tests.support.jobs import free_port, merged, run, wait_until
from tests.support.judge import mock_judge
from tests.support.models import generation_of, plain_generations
from tests.support.servers import last_text, letter_model, llama_server, mock_server, write_gguf

KEY = "sk-" + "q1W2e3R4" * 4
TEXTS = [f"row {number} of the set" for number in range(12)]
DATA = {"rows": [{"q": text} for text in TEXTS], "prompt": "q", "target": "q"}
BASE = {"mode": "eval", "wandb": {"mode": "disabled"}, "eval": {"qa": {"type": "exact_match", "data": DATA}}}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GENEXP_CACHE", str(tmp_path / "cache"))


def at(url, **settings):
    return {"model": {"name": "tiny", "base_url": url, "retries": 0, **settings}}


@pytest.mark.parametrize(
    ("layer", "key"),
    [
        *[({"mode": mode}, "mode") for mode in ("train", "score", "preview", "plan")],
        ({"fsdp": {"strategy": "full_shard"}}, "fsdp"),
        ({"precision": "bf16"}, "precision"),
        ({"trainer": {"bf16": True}}, "trainer.bf16"),
        ({"reproducible": True}, "reproducible"),
        ({"backend": "mine.py:Echo"}, "backend"),
        ({"model": {"dtype": "bfloat16"}}, "model.dtype"),
        ({"model": {"lora": True}}, "model.lora"),
        ({"model": {"revision": "v2"}}, "model.revision"),
        ({"model": {"chat_template": "{{ 1 }}"}}, "model.chat_template"),
        ({"model": {"base_url": None}}, "model.retries"),
        ({"model": {"base_url": "localhost:8000"}}, "model.base_url"),
        ({"model": {"base_url": "http://127.0.0.1:9/v1/chat/completions"}}, "model.base_url"),
        ({"model": {"concurrency": 0}}, "model.concurrency"),
        ({"model": {"request": {"extra_body": {"n": 2}}}}, "model.request.n"),
        ({"model": {"request": {"seed": 1}}}, "model.request.seed"),
    ],
)
def test_a_setting_that_a_server_cannot_follow_is_refused_by_name(layer, key):
    with pytest.raises(GenexpError, match=f"^{key}: "):
        parse_config(merged(BASE, at("http://127.0.0.1:9/v1"), layer))


def test_a_users_model_class_keeps_its_arguments_of_these_names():
    config = parse_config(merged(BASE, {"model": {"_target_": "mine.py:Net", "timeout": 3, "tokenizer": "x"}}))
    assert (config.server, config.model.arguments) == (None, {"timeout": 3, "tokenizer": "x"})


def test_a_key_inside_an_overrides_mapping_is_redacted():
    override = "model={name:a,api_key: k-1,request:{extra_headers:{Authorization:'Bearer k,2'}},token:${oc.env:T}}"
    expected = "model={name:a,api_key:<redacted>,request:{extra_headers:{Authorization:<redacted>}},token:${oc.env:T}}"
    assert redact_override(override) == expected


def test_a_served_name_that_is_also_a_folder_stays_as_it_is_on_a_resume_from_elsewhere(tmp_path):
    (tmp_path / "tiny").mkdir()
    model = relocated(at("http://127.0.0.1:9/v1", tokenizer="tiny"), tmp_path)["model"]
    assert (model["name"], model["tokenizer"]) == ("tiny", str(tmp_path / "tiny"))


@pytest.mark.reference
def test_an_interrupted_evaluation_goes_on_and_the_key_is_never_saved(tmp_path):
    stuck = threading.Event()

    def reply(body):
        if len(server.asked) in (5, 9):
            stuck.wait(60)
        return 400 if len(server.asked) == 12 else last_text(body)

    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in DATA["rows"]))
    evaluator = "eval.qa={type:exact_match,data:{path:rows.jsonl,prompt:q,target:q}}"
    with mock_server(reply) as server:
        model = ["model.name=tiny", f"model.base_url={server.url}", f"model.api_key={KEY}", "model.concurrency=1"]
        first_command = ["mode=eval", *model, evaluator, "wandb.mode=disabled"]
        # Ctrl-C, then the same command again, which is killed, and then a resume.
        for folder, requests, stop in (("a", 5, signal.SIGINT), ("b", 9, signal.SIGKILL)):
            with started(*first_command, f"hydra.run.dir={folder}", cwd=tmp_path) as job:
                wait_until(lambda requests=requests: len(server.asked) == requests or job.poll() is not None)
                for process in (*job.children(), job):
                    os.kill(process.pid, stop)
                job.wait(20)
        stuck.set()
        printed = command("resume=b", f"model.api_key={KEY}", cwd=tmp_path)
        assert "failed on 1 of the 12 rows" in printed
        assert "resume=" in printed
        command("rescore", "b", "eval.qa.normalize=lowercase", cwd=tmp_path)
        assert json.loads((tmp_path / "b/results.json").read_text())["metrics"]["eval/qa/failed"] == 1 / 12
        command("resume=b", f"model.api_key={KEY}", cwd=tmp_path)
    metrics = json.loads((tmp_path / "b/results.json").read_text())["metrics"]
    assert (metrics["eval/qa/exact_match"], metrics["eval/qa/failed"]) == (1, 0)
    assert len(server.asked) == 12 + 3  # two requests were open when their run stopped, and one failed
    assert server.headers[-1]["Authorization"] == f"Bearer {KEY}"
    assert KEY not in printed
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert not list((tmp_path / "cache/replies").iterdir())


@pytest.mark.slow
def test_other_weights_behind_the_same_url_and_name_are_asked_afresh(tmp_path):
    """The row that is too long leaves each evaluation unfinished, so that its replies are kept."""
    port, prompts = free_port(), ["ab#", "#cd#"]
    evaluators = {"eval": {"qa": generation_of([*prompts, "x" * 3000], max_new_tokens=8)}}
    model = letter_model()
    seen = set()
    for weights, folder, layer in ((0, "a", {}), (1, "b", {}), (2, "b", {"resume": "auto"})):
        # These weights differ only for a sign that the rows have, and in a bias too slight to change any other answer.
        with torch.no_grad():
            model.model.embed_tokens.weight[tiny_tokenizer().encode("#"), 1:] *= -3 - weights
            model.lm_head.weight[tiny_tokenizer().encode("s"), 0] += 0.002
        with llama_server(write_gguf(model, tmp_path / "tiny.gguf"), port=port) as url:
            done = run(tmp_path / folder, at(url), layer, base=BASE | evaluators)
        answers = [sample["prediction"] for sample in done.samples("qa", 0)]
        assert answers == [*plain_generations(model, prompts, max_new_tokens=8), None]
        seen.add(tuple(answers))
    assert len(seen) == 3


@pytest.mark.slow
def test_runs_are_compared_on_the_rows_that_both_answered(tmp_path):
    """A is behind only by rows that B fails on, so they tie. As many rows fail on either side."""
    others = {
        "qa": {"group_by": "{{ q | length }}"},
        "text": {"type": "text_overlap", "data": DATA, "bootstrap": 20},
        "graded": {"type": "judge", "data": DATA, "model": "judge", "rubric": "{{ prediction }}"},
    }

    def job(name, fails, wrong):
        replies = dict.fromkeys(fails, 400) | dict.fromkeys(wrong, "of the set")
        with (
            mock_server(lambda body: replies.get(last_text(body), last_text(body))) as server,
            mock_judge(lambda text: "5" if "row" in text else "1") as judge,
        ):
            others["graded"]["base_url"] = judge.url
            return run(tmp_path / name, at(server.url), {"eval": others}, base=BASE, overrides=[f"model={name}"])

    a, b = job("a", fails=TEXTS[:2], wrong=TEXTS[2:5]), job("b", fails=TEXTS[2:4], wrong=TEXTS[4:5])
    assert (a.latest_metrics()["eval/qa/exact_match"], b.latest_metrics()["eval/qa/exact_match"]) == (0.7, 0.9)
    exact, text, graded = compare_runs([a.path, b.path], step=None)
    assert (exact["n"], exact["flips"]) == (8, [])
    assert "4 rows are left out" in exact["notes"][0]
    assert exact["metrics"]["exact_match"]["a"] == pytest.approx(7 / 8)
    assert exact["metrics"]["macro/exact_match"]["a"] == pytest.approx((5 / 6 + 2 / 2) / 2)
    assert graded["metrics"]["score"]["a"] == pytest.approx((7 * 5 + 1) / 8)
    for metric in (exact["metrics"]["exact_match"], text["metrics"]["bleu"], graded["metrics"]["score"]):
        assert (metric["verdict"], metric["ci_low"] < 0 < metric["ci_high"]) == ("tie", True)
    assert "tie, at 0.875. These 8 rows" in verdict_of(rank([summarise(a), summarise(b)]))

"""The docs' examples, as a reader would copy them, with a tiny model and local data."""

import csv
import json
import re

import pytest
import yaml

from genexp.app import preview
from genexp.data.spec import DataSpec
from genexp.runs.folder import RunFolder, runs_in
from genexp.training.sequences import training_sequences
from tests.support.browser import column
from tests.support.commands import command
from tests.support.docs import code_blocks, commands_in, save_files
from tests.support.harness import write_group, write_rows, write_task
from tests.support.jobs import run
from tests.support.judge import mock_judge
from tests.support.models import texts
from tests.support.templates import codec_of, family_tokenizer

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": text, "choices": {"text": ["xq", "ac", "ll", "20"], "label": [*"ABCD"]}, "answerKey": "ABCD"[at % 4]}
    for at, text in enumerate(texts(range(3, 19)))
]


def local_benchmarks(folder):
    """Under the names of those that the docs take from the hub."""
    folder.mkdir(exist_ok=True)
    files = dict.fromkeys(("train", "validation", "test"), write_rows(folder / "rows.jsonl", QUESTIONS))
    for name in ("arc_easy", "hellaswag", "gsm8k", "subject"):
        write_task(folder, name, files, "arc/arc_easy.yaml")
    write_group(folder, "mmlu", ["subject"])
    return str(folder)


@pytest.mark.reference
def test_the_tutorial(tmp_path, open_report):
    save_files("docs/tutorial.md", tmp_path)
    tiny = ["model.name=generated:gpt2", "wandb.mode=disabled", "launch.device=cpu"]
    tiny.append(f"eval.science.include_path={local_benchmarks(tmp_path / 'tasks')}")
    previewed, _, listing, _, compared, _ = (
        command(*each, *(tiny if "+experiment=two_tasks" in each else []), cwd=tmp_path)
        for each in commands_in("docs/tutorial.md")
    )
    jobs, chosen = runs_in(tmp_path / "runs/rates"), RunFolder(tmp_path / "runs/rates/2")
    assert "66.7%" in previewed
    assert listing.count("finished") == len(jobs) == 4
    assert all(job.results()["sharded"] and (job / "model/adapter_config.json").is_file() for job in jobs)
    assert chosen.latest_metrics()["eval/tickets/seen_in_training"] == 0
    assert chosen.sample_steps("dates") == [0, 6, 12]
    assert "dates, 24 paired examples" in compared
    assert (tmp_path / "runs/rates/summary.tex").read_text().count("& 2 &") == 2

    page = open_report(chosen)
    page.select_option("#evaluator", "science")
    page.select_option("#step", "12")
    page.select_option("#filter", "broken")
    pairs = zip(chosen.samples("science", 0), chosen.samples("science", 12), strict=True)
    assert column(page, "samples", 1) == [str(a["index"]) for a, b in pairs if b["score"] < a["score"]] != []


EXAMPLES = [
    pytest.param(page, values, id=f"{page}-{number}")
    for page in ("evaluators", "benchmarks", "own-code", "data")
    for number, values in enumerate(map(yaml.safe_load, code_blocks(f"docs/{page}.md", "yaml")))
    if values.keys() <= {"eval", "select", "trainer", "model", "data"}
]


@pytest.mark.parametrize(("page", "values"), EXAMPLES)
def test_each_config_example_runs(tmp_path, monkeypatch, page, values):
    monkeypatch.chdir(tmp_path)
    save_files(f"docs/{page}.md", tmp_path)
    rows = [
        {
            "question": f"What is {n}?",
            "answer": f"#### {n}",
            "topic": "ab"[n % 2],
            "level": n % 5,
            "text": "Hi",
            "category": "x",
        }
        for n in range(20)
    ]
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    write_rows(tmp_path / "chats.jsonl", [{"messages": chat}] * 20)
    for name in ("train", "test"):
        write_rows(tmp_path / f"{name}.jsonl", rows)
        with (tmp_path / f"{name}.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows([rows[0], *(row.values() for row in rows)])
    tasks = local_benchmarks(tmp_path / "tasks")
    with mock_judge(lambda _: "3") as server:
        values = json.loads(json.dumps(values).replace("http://localhost:8000/v1", server.url))
        for each in values.get("eval", {}).values():
            each |= {"include_path": tasks} if each.get("type") == "lm_eval" else {}
            each.get("generate", {}).update(max_new_tokens=4)
        base = {"model": {"name": "generated:gpt2"}, "launch": {"device": "cpu"}, "wandb": {"mode": "disabled"}}
        base |= {"data": {"path": "train.csv"}} if "data" not in values else {}
        done = run(tmp_path / "run", values, {"trainer": {"max_steps": 1, "eval_on_start": False}}, base=base)
    assert done.results()["step"] == 1
    assert all(done.latest_metrics()[f"eval/{name}/n"] for name in values.get("eval", ()))


def test_the_documented_previews_are_real():
    codec = codec_of(family_tokenizer("qwen3"))
    for row, shown in zip(*(code_blocks("docs/data.md", kind) for kind in ("json", "text")), strict=True):
        (sequence,) = training_sequences(DataSpec(rows=[json.loads(row)], messages="messages"), codec)
        pattern = ".*".join(map(re.escape, shown.strip().split("[...]")))
        assert re.fullmatch(pattern, preview._rendered(sequence, codec), re.DOTALL)


@pytest.mark.reference
def test_the_readmes_benchmark_command_runs(tmp_path):
    (arguments,) = (each for each in commands_in("README.md") if "eval=[mmlu,gsm8k]" in each)
    local = [f"eval.{name}.include_path={local_benchmarks(tmp_path / 'tasks')}" for name in ("mmlu", "gsm8k_harness")]
    tiny = ["model.name=generated:gpt2", "data.max_length=64", "trainer.max_steps=1", "trainer.eval_on_start=false"]
    command(
        *arguments,
        *local,
        *tiny,
        "launch.device=cpu",
        "launch.nproc=1",
        "wandb.mode=disabled",
        "hydra.run.dir=run",
        cwd=tmp_path,
    )
    metrics = RunFolder(tmp_path / "run").latest_metrics()
    assert [metrics[f"eval/{name}/n"] for name in ("mmlu", "gsm8k_harness", "answers")] == [5, 8, 32]

"""The docs' examples, as a reader would copy them, with a tiny model and local data."""

import csv
import json
import math
import re
import sys

import pytest
import yaml
from torch.distributed.checkpoint import FileSystemReader

from genexp.app import preview
from genexp.data.spec import DataSpec
from genexp.runs.folder import RunFolder, runs_in
from genexp.training.sequences import training_sequences
from tests.support.browser import column
from tests.support.commands import command
from tests.support.docs import code_blocks, commands_in, save_files
from tests.support.harness import write_group, write_rows, write_task
from tests.support.jobs import merged, run
from tests.support.judge import mock_judge
from tests.support.models import texts
from tests.support.templates import codec_of, family_tokenizer

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": text, "choices": {"text": ["xq", "ac", "ll", "20"], "label": [*"ABCD"]}, "answerKey": "ABCD"[row % 4]}
    for row, text in enumerate(texts(range(3, 19)))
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
def test_the_tutorial(tmp_path):
    save_files("docs/tutorial.md", tmp_path)
    outputs = []
    for arguments in commands_in("docs/tutorial.md"):
        quick = ["trainer.max_steps=2", "wandb.mode=disabled", "launch.device=cpu"] if "my_conf" in arguments else []
        tiny = ["model.name=generated:gpt2"] if "+experiment=sft" in arguments else []
        outputs.append(command(*arguments, *quick, *tiny, cwd=tmp_path))
    _, previewed, _, _, reported = outputs
    sft, dpo, grpo = (RunFolder(tmp_path / "runs" / name) for name in ("sft", "dpo", "grpo"))
    assert re.search(r"chosen: +⟦ ?(19|20)([\d-]{8}).*\nrejected: ⟦ ?(?!\1)\d\d\2", previewed)
    assert "train/rewards/margins" in set().union(*dpo.events())
    assert {"train/rewards/exact_match/mean", "train/rewards/parts_right/mean"} <= set().union(*grpo.events())
    assert list(grpo.results()["provenance"]["code"]) == ["metrics.py"]
    for run_folder in (sft, dpo, grpo):
        for name in ("words", "short", "digits"):
            metrics = run_folder.latest_metrics()
            assert [metrics[f"eval/{name}/{count}"] for count in ("n", "ceiling", "seen_in_training")] == [48, 1, 0]
    assert all(name in reported for name in ("sft", "dpo", "grpo", "digits/exact_match"))
    assert (grpo / "stages/report.html").is_file()


@pytest.mark.reference
def test_the_tutorial_of_a_sweep(tmp_path, open_report):
    save_files("docs/tutorial-sweep.md", tmp_path)
    tiny = ["model.name=generated:gpt2", "wandb.mode=disabled", "launch.device=cpu"]
    tiny.append(f"eval.science.include_path={local_benchmarks(tmp_path / 'tasks')}")
    previewed, _, listing, _, compared, _ = (
        command(*arguments, *(tiny if "+experiment=two_tasks" in arguments else []), cwd=tmp_path)
        for arguments in commands_in("docs/tutorial-sweep.md")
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


ROWS = [
    {
        "question": f"What is {number}?",
        "answer": f"#### {number}",
        "topic": "ab"[number % 2],
        "level": number % 5,
        "text": "Hi",
        "category": "x",
    }
    for number in range(20)
]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ONE_STEP = {
    "model": {"name": "generated:gpt2"},
    "launch": {"device": "cpu"},
    "wandb": {"mode": "disabled"},
    "trainer": {"max_steps": 1, "logging_steps": 1, "eval_on_start": False},
}


def config_examples():
    """Return the pages' YAML examples, each under its page and the name of its first evaluator or key."""
    examples = {}
    for page in ("evaluators", "benchmarks", "own-code", "data", "chat"):
        for block in code_blocks(f"docs/{page}.md", "yaml"):
            values = yaml.safe_load(block)
            first_key = next(iter(values.get("eval") or next(iter(values.values()))))
            assert (page, first_key) not in examples
            examples[page, first_key] = values
    return examples


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    """Return a function that runs a page's example for one step, in a folder with the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "chats.jsonl", [{"messages": CHAT}] * 20)
    for name in ("train", "test"):
        write_rows(tmp_path / f"{name}.jsonl", ROWS)
        with (tmp_path / f"{name}.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows([ROWS[0], *(row.values() for row in ROWS)])

    def run_example(page, first_key, changes=None, folder="run", **options):
        save_files(f"docs/{page}.md", tmp_path)
        values = config_examples()[page, first_key]
        for evaluator in values.get("eval", {}).values():
            evaluator.get("generate", {}).update(max_new_tokens=4)
        base = ONE_STEP if "data" in values else merged(ONE_STEP, {"data": {"path": "train.csv"}})
        return run(tmp_path / folder, values, changes or {}, base=base, **options)

    return run_example


def predictions(done, name, step=1):
    return [sample["prediction"] for sample in done.samples(name, step)]


def test_every_config_example_has_a_test_below():
    assert set(config_examples()) == {
        *(("evaluators", name) for name in ("gsm8k", "sums", "brief", "code", "helpful", "versus", "qa")),
        *(("own-code", name) for name in ("callbacks", "mine", "qa")),
        *(("data", name) for name in ("path", "mix")),
        ("benchmarks", "bench"),
        *(("chat", name) for name in ("answers", "steps")),
    }


def test_the_few_shot_example_takes_three_shots_out_of_its_rows(run_example):
    samples = run_example("evaluators", "gsm8k").samples("gsm8k", 1)
    assert [sample["prompt"].count("Question:") for sample in samples] == [4] * 17


def test_the_maths_example_draws_eight_samples(run_example):
    done = run_example("evaluators", "sums")
    assert [len(sample["predictions"]) for sample in done.samples("sums", 1)] == [8] * 20
    assert {"eval/sums/pass@1", "eval/sums/pass@8", "eval/sums/majority"} <= done.latest_metrics().keys()


def test_the_function_example_gives_its_metric(run_example):
    done = run_example("evaluators", "brief")
    brief_answers = [text for text in predictions(done, "brief") if len(text.split()) <= 20]
    assert done.latest_metrics()["eval/brief/is_brief"] == len(brief_answers) / 20 > 0


def test_the_judge_example_sends_its_rubric_and_reports_the_mean_verdict(run_example):
    with mock_judge(lambda rubric: "5" if "Question: What is 7?" in rubric else "1") as server:
        done = run_example("evaluators", "helpful", {"eval": {"helpful": {"base_url": server.url}}})
    assert done.latest_metrics()["eval/helpful/score"] == (5 + 19 * 1) / 20


def test_the_pass_at_k_example_runs_the_tests_of_each_row(run_example, tmp_path):
    rows = [{"question": "x = 1", "tests": "assert x == 2", "prediction": [" + 1", " * 2", "", " +"]}]
    write_rows(tmp_path / "problems.jsonl", rows)
    done = run_example("evaluators", "code", {"mode": "score"})
    # Of the six pairs of these samples, only the last two both fail.
    assert done.results()["best"]["value"] == pytest.approx(5 / 6)


def test_the_win_rate_example_compares_with_another_run(run_example):
    run_example("evaluators", "brief", folder="runs/sft")
    with mock_judge(lambda rubric: "tie" if rubric.startswith("Which answer explains better?") else "") as server:
        done = run_example("evaluators", "versus", {"eval": {"versus": {"base_url": server.url}}})
    assert (done.results()["best"]["value"], done.latest_metrics()["eval/versus/ties"]) == (0.5, 1)


def test_the_every_turn_example_scores_each_turn(run_example, tmp_path):
    call = {"name": "greet", "arguments": {}}
    calling = [CHAT[0], {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Hello"}, CHAT[1]]
    write_rows(tmp_path / "trajectories.jsonl", [{"messages": calling, "prediction": ["Hello", "Hello"]}])
    metrics = run_example("chat", "steps", {"mode": "score"}).latest_metrics()
    assert [metrics[f"eval/steps/by/{turn}/call_accuracy"] for turn in (1, 2)] == [0, 1]


def test_the_groups_example_selects_on_the_mean_of_its_groups(run_example):
    done = run_example("evaluators", "qa")
    assert [done.latest_metrics()[f"eval/qa/by/{topic}/n"] for topic in "ab"] == [10, 10]
    assert done.results()["best"]["metric"] == "eval/qa/macro/exact_match"


def test_the_benchmark_example_scores_ten_documents_of_each_task(run_example, tmp_path):
    local_tasks = {"eval": {"bench": {"include_path": local_benchmarks(tmp_path / "tasks")}}}
    done = run_example("benchmarks", "bench", local_tasks)
    assert done.latest_metrics()["eval/bench/n"] == 20
    assert "eval/bench/arc_easy/acc" in done.latest_metrics()
    assert done.results()["best"]["metric"] == "eval/bench/mmlu/acc"


def test_the_training_example_uses_its_callback_optimizer_and_loss(run_example, tmp_path):
    def print_to_a_file():
        sys.stdout = (tmp_path / "printed.txt").open("w", buffering=1)

    changes = {"trainer": {"save_steps": 1}, "eval": {"held": {"type": "perplexity", "data": {"path": "test.csv"}}}}
    done = run_example("own-code", "callbacks", changes, before=print_to_a_file)
    assert re.search(r"^runs \{.*held/perplexity", (tmp_path / "printed.txt").read_text(), re.MULTILINE)

    optimizer_state = FileSystemReader(done / "checkpoints/checkpoint-1/optimizer").read_metadata().state_dict_metadata
    assert any("momentum_buffer" in key for key in optimizer_state)  # SGD's, where AdamW has `exp_avg`

    # A new model's logits are all near 0, so their logsumexp is near the logarithm of the vocabulary's size.
    without_z_loss = run_example("own-code", "callbacks", {"trainer": {"loss": {"weight": 0.0}}}, folder="plain")
    vocabulary_size = json.loads((done / "model/config.json").read_text())["vocab_size"]
    z_loss = done.events()[0]["train/loss"] - without_z_loss.events()[0]["train/loss"]
    assert z_loss == pytest.approx(1e-4 * math.log(vocabulary_size) ** 2, rel=0.2)


def test_the_evaluator_class_example_counts_words(run_example):
    done = run_example("own-code", "mine")
    words = " ".join(predictions(done, "mine")).lower().split()
    assert done.latest_metrics()["eval/mine/words"] == len(words) / 20 > 0
    assert done.latest_metrics()["eval/mine/distinct"] == len(set(words)) / len(words)


@pytest.mark.parametrize("chat", [False, True])
def test_the_back_end_example_answers_in_place_of_a_model(run_example, chat):
    done = run_example("own-code", "qa", {"model": {"name": "never/loaded"}, "eval": {"qa": {"data": {"chat": chat}}}})
    assert predictions(done, "qa", step=0) == [f"is {number}?" for number in range(20)]


# The mix takes 95% of the 20 chats, and the 8 rows whose level is above 2.
@pytest.mark.parametrize(("first_key", "rows"), [("path", 20), ("mix", 19 + 8)])
def test_the_data_examples_train_on_the_rows_that_they_pick(run_example, first_key, rows):
    assert run_example("data", first_key).results()["train_rows"] == rows


def test_the_chat_example_trains_on_conversations_and_scores_pairs(run_example):
    done = run_example("chat", "answers")
    assert done.results()["train_rows"] == 20
    assert [sample["references"] for sample in done.samples("answers", 1)] == [[row["answer"]] for row in ROWS]


def test_the_documented_previews_are_real():
    codec = codec_of(family_tokenizer("qwen3"))
    for row, shown in zip(*(code_blocks("docs/data.md", kind) for kind in ("json", "text")), strict=True):
        (sequence,) = training_sequences(DataSpec(rows=[json.loads(row)], messages="messages"), codec)
        pattern = ".*".join(map(re.escape, shown.strip().split("[...]")))
        assert re.fullmatch(pattern, preview._rendered(sequence, codec), re.DOTALL)


@pytest.mark.reference
def test_the_readmes_benchmark_command_runs(tmp_path):
    (arguments,) = (words for words in commands_in("README.md") if "eval=[mmlu,gsm8k]" in words)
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

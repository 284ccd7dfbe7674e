"""Inspect's tasks on a scripted back end: batches, metrics, faults and refusals. All share one worker."""

import json
import math
import os
import tempfile
import zipfile
from contextlib import suppress

import numpy as np
import psutil
import pytest
from PIL import Image
from scipy import stats

from genexp.app.checkpoint_scorer import has_no_score
from genexp.codecs.messages import MessageCodec
from genexp.core.errors import GenexpError
from genexp.core.requests import Answer, Generate
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.session import Session
from genexp.evaluation.task_setup import make_tasks
from genexp.evaluators.agents.turns import options_of
from genexp.models.tiny import tiny_tokenizer
from genexp.runs.config import parse_config
from genexp.runs.resume import changes, relocated
from tests.support.agents import TASKS, Scripted, calls_then_repeats, inspect_task, scripted_result, tasks_of
from tests.support.jobs import alive, wait_until
from tests.support.models import causal_model, evaluated
from tests.support.ranks import start_ranks
from tests.support.servers import CHATML, last_text, letter_model, llama_server, mock_server, served, write_gguf

pytestmark = pytest.mark.slow


def errors_of(result):
    return {sample["prompt"].removeprefix("user: "): sample["error"] for sample in result.samples if sample["failed"]}


def test_all_pending_turns_are_one_batch_and_the_tools_run():
    backend = Scripted()
    result = scripted_result(inspect_task("flips"), backend)
    assert [len(batch) for batch in backend.batches] == [5, 5]
    assert result.metrics["includes/accuracy"] == 1
    assert result.presentation.view == "transcript"
    sample = result.samples[1]
    assert (sample["prediction"], sample["score"], sample["score_metric"]) == ("eeb", 1, "includes/accuracy")
    call = {"name": "flip", "arguments": {"word": "bee"}}
    assert sample["transcript"] == [
        {"role": "user", "content": "bee"},
        {"role": "assistant", "content": "", "reasoning": "I need the tool.", "tool_calls": [call]},
        {"role": "tool", "content": "eeb", "name": "flip"},
        {"role": "assistant", "content": "eeb"},
    ]
    _, asked, replied = backend.batches[1][1].messages
    assert asked["reasoning_content"] == "I need the tool."
    assert asked["tool_calls"] == [{"id": replied["tool_call_id"], "type": "function", "function": call}]


@pytest.mark.parametrize(("reproducible", "sizes"), [(False, [3, 2, 1]), (True, [3, 3])])
def test_a_slow_tool_holds_up_the_batch_only_if_that_must_be_reproducible(reproducible, sizes):
    backend = Scripted(reproducible=reproducible)
    scripted_result(inspect_task("flips", {"words": ["ant", "slow", "cat"]}), backend)
    assert [len(batch) for batch in backend.batches] == sizes


def test_a_tool_that_raises_or_hangs_costs_its_sample(tmp_path):
    words = [
        "alarm",
        "raises",
        "awaits",
        "blocks",
        "objects",
        *["queues"] * 5,
    ]  # Five queue for longer than the timeout.
    result = scripted_result(inspect_task("flips", {"words": words}, timeout=1))
    errors = errors_of(result)
    assert list(errors) == ["raises", "awaits", "blocks"]
    assert "no such word" in errors["raises"]
    assert errors["awaits"] == errors["blocks"]
    assert "`timeout`" in errors["blocks"]
    assert result.samples[4]["transcript"][2]["error"] == "try another"
    assert result.samples[4]["prediction"] == "Error: try another"
    assert (result.metrics["n"], result.metrics["failed"]) == (10, 0.3)
    assert result.metrics["includes/accuracy"] == pytest.approx(6 / 7)
    assert result.metrics["includes/accuracy_ci_low"] < 6 / 7 < result.metrics["includes/accuracy_ci_high"]
    result.write_log(tmp_path / "log.eval")
    assert sum(name.startswith("samples/") for name in zipfile.ZipFile(tmp_path / "log.eval").namelist()) == 10


@pytest.mark.reference
@pytest.mark.parametrize(
    ("word", "error"), [("exits", "exited with status 3"), ("resists", "`timeout`"), ("thread", "`timeout`")]
)
def test_a_tool_that_takes_the_worker_down_costs_its_sample(word, error):
    result = scripted_result(inspect_task("flips", {"words": [word, "ant"]}, timeout=1))
    assert list(errors_of(result)) == [word]
    assert error in errors_of(result)[word]
    assert result.metrics["includes/accuracy"] == 1


@pytest.mark.reference
def test_a_rank_that_is_killed_leaves_no_worker_and_no_files(tmp_path):
    def die_while_a_tool_runs():
        def script(request):
            if request.messages[-1]["role"] == "tool":
                (tmp_path / "worker").write_text(str(*(child.pid for child in psutil.Process().children())))
                os._exit(9)
            return calls_then_repeats(request)

        tempfile.tempdir = str(tmp_path)
        scripted_result(inspect_task("flips", {"words": ["ant", "awaits"]}), Scripted(script))

    assert start_ranks(1, die_while_a_tool_runs) == [(False, "exit status 9")]
    with suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int((tmp_path / "worker").read_text()))
        wait_until(lambda: not alive([worker]), seconds=60)
    assert [path.name for path in tmp_path.iterdir()] == ["worker"]


def test_if_every_sample_fails_there_is_no_score():
    result = scripted_result(inspect_task("flips", {"words": ["raises", "raises"]}))
    assert math.isnan(result.metrics["includes/accuracy"])
    assert result.metrics["failed"] == 1
    assert has_no_score(result.metrics, result.presentation)  # So `evaluate` leaves the step open.


def test_a_malformed_call_is_told_to_the_model_until_the_tasks_limit():
    result = scripted_result(inspect_task("flips", limit=1), Scripted(lambda _: Answer("", malformed=True)))
    (sample,) = result.samples
    assert "could not be parsed" in sample["transcript"][2]["error"]
    assert (sample["limit"], result.metrics["limited"], result.metrics["failed"]) == ("message", 1, 0)


def test_epochs_are_reduced_by_inspect_and_count_as_one_draw():
    def script(request):
        return Answer("abc"[request.index % 3] * 2 + "xyz"[request.index % 2])

    config = inspect_task("talk", {"reducers": ["mean", "max"]}, epochs=3, group_by="side", bootstrap=20)
    result = scripted_result(config, Scripted(script))
    right = np.array([sample["references"][0] in sample["prediction"] for sample in result.samples]).reshape(5, 3)
    assert 0 < right.mean() < right.max(axis=1).mean()
    assert result.metrics["includes/mean/accuracy"] == pytest.approx(right.mean())
    assert result.metrics["includes/max/accuracy"] == pytest.approx(right.max(axis=1).mean())
    assert result.metrics["by/b/includes/mean/accuracy"] == pytest.approx(right[1::2].mean())
    assert result.metrics["includes/mean/stderr"] == pytest.approx(stats.sem(right.mean(axis=1)))
    wilson = stats.binomtest(int(right.max(axis=1).sum()), 5).proportion_ci(method="wilson")
    assert result.metrics["includes/max/accuracy_ci_high"] == pytest.approx(wilson.high)
    assert "letters/length/mean/grouped_a_ci_low" in result.metrics  # a metric of the task's own is bootstrapped
    assert result.declared["includes/mean/stderr"].better is None
    assert "includes/mean/stderr_ci_low" not in result.metrics


def test_metrics_are_known_for_select_before_any_sample_is_scored():
    (task,) = tasks_of(inspect_task("talk", lower_is_better=["letters/length/grouped_a"]))
    directions = {name: metric.better for name, metric in task.declared.items() if metric.better}
    higher = ["includes/accuracy", "letters/low/mean", "letters/low/largest_third", "letters/length/mean"]
    assert directions == dict.fromkeys([*higher, "letters/length/grouped_b"], "higher") | {
        "letters/length/grouped_a": "lower"
    }


def test_select_may_name_a_key_that_the_scorer_declares_as_a_pattern():
    def objective(select):
        config = parse_config({"mode": "eval", "eval": {"agent": inspect_task("any_key")}, "select": select})
        (task,) = make_tasks(config.evaluators, MessageCodec())
        return config.objective_among({"agent": task.declared})

    assert objective("agent/letters/low/mean").key == "eval/agent/letters/low/mean"
    assert "letters/low/mean" in scripted_result(inspect_task("any_key", bootstrap=0)).declared
    for select in ("agent/letters/low/stderr", "agent/leters/low/mean", "agent/mean"):
        with pytest.raises(GenexpError, match="select: "):
            objective(select)


def test_an_unscored_sample_is_left_out_and_the_tasks_own_model_is_replaced():
    backend = Scripted()
    result = scripted_result(inspect_task("partly_scored"), backend)
    assert len(backend.batches[0]) == 5
    assert (result.metrics["undecided/accuracy"], result.metrics["failed"]) == (0.25, 0)
    assert result.samples[1]["score"] is None


def test_inspects_cache_never_answers_for_other_weights():
    tasks = tasks_of(inspect_task("talk", {"cache": True}, limit=1))
    for text in ("before", "after"):
        result = Session(tasks, Scripted(lambda _, text=text: Answer(text))).evaluate(0).results["agent"]
        assert result.samples[0]["prediction"] == text


def test_a_samples_random_draws_do_not_depend_on_which_others_share_its_rank():
    def prompts_of(*words):
        backend = Scripted()
        scripted_result(inspect_task("draws_as_it_runs", {"words": words}, bootstrap=0), backend)
        return [request.messages[0]["content"] for request in backend.batches[0]]

    of_ant, of_bee = prompts_of("ant", "bee")
    assert prompts_of("bee") == [of_bee]
    assert of_ant.replace("ant", "bee") != of_bee


def test_cluster_by_holds_with_epochs_and_greedy_epochs_are_warned_of(caplog):
    result = scripted_result(inspect_task("talk", epochs=2, cluster_by="side", bootstrap=20))
    assert [sample["in_cluster"] for sample in result.samples] == [0, 0, 2, 2, 0, 0, 2, 2, 0, 0]
    assert "2 epochs, but decoding is greedy" in caplog.text


def test_a_shuffle_without_a_seed_is_the_same_every_time():
    first, second = (
        [(row.messages, row.choices) for row in tasks_of(inspect_task("shuffled"))[0].examples] for _ in "12"
    )
    assert first == second
    assert [messages[0]["content"] for messages, _ in first] != ["ant", "bee", "cat", "dog", "eel"]


@pytest.mark.parametrize(
    ("of_task", "of_config", "expected"),
    [
        ({}, {}, Generate(max_new_tokens=2048)),
        ({"temperature": 0, "top_p": 0.5, "max_tokens": 9}, {}, Generate(max_new_tokens=9)),
        (
            {"top_k": 5, "stop_seqs": ["x"]},
            {"max_new_tokens": 3},
            Generate(max_new_tokens=3, do_sample=True, top_k=5, stop=("x",)),
        ),
        ({"temperature": 0.7}, {"do_sample": False}, Generate(max_new_tokens=2048)),
        ({"temperature": 0.7}, {"temperature": 0.2}, Generate(max_new_tokens=2048, do_sample=True, temperature=0.2)),
    ],
)
def test_the_config_goes_over_the_tasks_decoding(of_task, of_config, expected):
    assert options_of(of_task, of_config, context_length=None) == expected


def test_the_tasks_generate_config_reaches_the_model():
    backend = Scripted()
    scripted_result(
        inspect_task("talk", {"config": {"temperature": 0.5, "system_message": "First."}}, limit=1), backend
    )
    assert backend.options == [Generate(max_new_tokens=12, do_sample=True, temperature=0.5)] * 2
    assert [message["content"] for message in backend.batches[0][0].messages] == ["First.", "Be brief.", "ant"]


def test_a_conversation_that_outgrows_the_context_ends_and_is_not_shortened():
    result = evaluated(causal_model(n_positions=44), inspect_task("talk", limit=1))
    first, second = (turn["content"] for turn in result.samples[0]["transcript"] if turn["role"] == "assistant")
    assert (bool(first), second, result.metrics["truncated"], result.metrics["failed"]) == (True, "", 1, 0)


def test_an_image_reaches_the_model(tmp_path):
    Image.new("RGB", (4, 4), "red").save(tmp_path / "red.png")

    def script(request):
        assert request.messages[0]["content"] == "<image>What is it?"
        return Answer("red" if Image.open(*request.images).getpixel((0, 0)) == (255, 0, 0) else "other")

    result = scripted_result(inspect_task("pictured", {"image": str(tmp_path / "red.png")}), Scripted(script))
    assert result.metrics["includes/accuracy"] == 1


def test_the_models_code_runs_only_in_the_sandbox_that_the_task_names():
    allowed = scripted_result(inspect_task("shell", {"of_task": "local"}, unsafe_code=True))
    assert allowed.samples[0]["prediction"] == "42\n"
    without_sandbox = scripted_result(inspect_task("shell", unsafe_code=True))
    assert "sandbox" in without_sandbox.samples[0]["error"]


def test_a_secret_that_a_tool_prints_is_not_saved(monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "k3y0f0ur0wn5h0p1234567")
    result = scripted_result(inspect_task("flips", {"words": ["leaks"]}))
    assert result.samples[0]["transcript"][2]["content"] == "<redacted>"
    assert "k3y0f" not in json.dumps(result.samples)


def test_a_later_turn_does_not_compute_the_conversation_again():
    model, tokenizer, tokens_read = letter_model(), tiny_tokenizer(chat_template=CHATML), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: tokens_read.append(inputs[0].numel()))
    result = evaluated(model, inspect_task("talk", bootstrap=0), tokenizer)
    conversations = [tokenizer.apply_chat_template(sample["transcript"], tokenize=False) for sample in result.samples]
    # A character is a token. Conversations that start alike share that start.
    distinct_starts = {text[:end] for text in conversations for end in range(1, len(text) + 1)}
    assert 0.5 * len(distinct_starts) < sum(tokens_read) <= len(distinct_starts)


def test_a_real_server_gives_the_local_models_transcripts(tmp_path):
    model = letter_model()
    with llama_server(write_gguf(model, tmp_path / "tiny.gguf")) as url:
        remote = served(url, inspect_task("talk", bootstrap=0))
    local = evaluated(model, inspect_task("talk", bootstrap=0), tiny_tokenizer(chat_template=CHATML))
    assert [sample["transcript"] for sample in remote.samples] == [sample["transcript"] for sample in local.samples]
    assert remote.metrics["letters/length/mean"] == local.metrics["letters/length/mean"]
    assert len({sample["prediction"] for sample in local.samples}) > 1


def test_a_servers_calls_are_run_and_its_failure_costs_one_sample_unless_that_filled_the_context():
    too_long = (400, "request (921 tokens) exceeds the available context size (256 tokens), try increasing it")

    def reply(body):
        text = last_text(body)
        if body["messages"][-1]["role"] == "tool":
            return {"eeb": 400, "tac": too_long}.get(text, text)
        call = {"id": "1", "type": "function", "function": {"name": "flip", "arguments": json.dumps({"word": text})}}
        return {"message": {"content": None, "tool_calls": [call]}}

    with mock_server(reply) as server:
        result = served(server.url, inspect_task("flips", bootstrap=20))
    assert [result.metrics[name] for name in ("includes/accuracy", "failed", "unanswered_rows")] == [0.75, 0.2, 1]
    assert [sample["truncated"] for sample in result.samples] == [0, 0, 1, 0, 0]
    assert list(errors_of(result)) == ["bee"]
    assert len(result.samples[1]["transcript"]) == 3


@pytest.mark.reference
def test_a_grader_that_the_config_names_is_asked_and_its_key_is_not_logged(tmp_path):
    import zipfile_zstd  # noqa: F401 (it teaches zipfile the log's compression)

    with mock_server(lambda body: "GRADE: C" if "bee" in last_text(body) else "GRADE: I") as server:
        grader = {"model": "openai-api/local/judge", "base_url": server.url, "api_key": "our-own-key", "temperature": 0}
        result = scripted_result(inspect_task("graded", model_roles={"grader": grader}))
    assert [sample["score"] for sample in result.samples] == [0, 1]
    assert [body["temperature"] for body in server.asked] == [0, 0]
    result.write_log(tmp_path / "log.eval")
    with zipfile.ZipFile(tmp_path / "log.eval") as archive:
        logged = b"".join(map(archive.read, archive.namelist()))
    assert (server.url.encode() in logged, b"our-own-key" in logged) == (True, False)


@pytest.mark.parametrize("own_scorer", [False, True])
def test_the_model_grades_itself_if_the_config_says_so(own_scorer):
    config = inspect_task("graded", {"own_scorer": own_scorer}, model_roles={"grader": "self"})
    result = scripted_result(config, Scripted(lambda _: Answer("GRADE: C")))
    assert [sample["score"] for sample in result.samples] == [1, 1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (inspect_task("talk") | {"task": "absent.py@talk"}, "agent.task: there is no file absent.py"),
        (inspect_task("talk") | {"task": f"{TASKS}:talk"}, "Inspect writes this as"),
        (inspect_task("talk") | {"task": str(TASKS)}, "has several tasks"),
        (inspect_task("talk") | {"task": "no_such_task"}, "finds no task"),
        (inspect_task("tlak"), "'tlak' not found"),
        (inspect_task("talk", {"cashe": True}), "task_args.cashe: unknown argument 'cashe'. Did you mean 'cache'"),
        (inspect_task("talk", {"config": {"frequency_penalty": 1}}), "sets `frequency_penalty`"),
        (inspect_task("talk", {"reducers": ["pass_at_2"]}, epochs=1), "pass_at_2"),
        (inspect_task("talk", generate={"temperature": 0.5}), "generate.temperature: has no effect without do_sample"),
        (inspect_task("talk", lower_is_better=["includes/acuracy"]), "Did you mean 'includes/accuracy'"),
        (inspect_task("talk", data={"path": "rows.jsonl"}), "brings its own"),
        (inspect_task("shell", {"of_task": "local"}), "unsafe_code: the task names the `local` sandbox"),
        (inspect_task("shell", {"of_sample": "local"}), "unsafe_code: sample 1 names the `local` sandbox"),
        (inspect_task("graded"), "model_roles: a scorer asks a model, and would get the one under test"),
        (inspect_task("graded", {"model": "none/none"}), "model_roles: the task asks none/none"),
    ],
)
def test_refused_before_any_weights_are_needed(config, message):
    with pytest.raises(GenexpError, match=message):
        tasks_of(config)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (inspect_task("graded", {"own_scorer": True}), "would get the one under test"),
        (inspect_task("graded", {"own_scorer": True, "model": "none/none"}), "the task asks none/none"),
        (inspect_task("flips", {"tool_choice": "any"}), "`tool_choice` forces a call"),
    ],
)
def test_refused_when_the_task_first_asks_for_it(config, message):
    with pytest.raises(GenexpError, match=message):
        scripted_result(config)


def test_the_tasks_file_is_found_from_another_working_folder(monkeypatch):
    saved = {"mode": "eval", "eval": {"agent": {"type": "inspect", "task": f"{TASKS.name}@talk"}}}
    moved = relocated(saved, TASKS.parent)
    assert moved["eval"]["agent"]["task"] == f"{TASKS}@talk"
    monkeypatch.chdir(TASKS.parent)
    assert not changes(parse_config(moved), parse_config(saved))


def test_a_plugin_of_the_same_name_wins(tmp_path, monkeypatch):
    (tmp_path / "looks.py").write_text(
        "from genexp.evaluators.exact_match import ExactMatch\nclass Looks(ExactMatch): ..."
    )
    (tmp_path / "looks-1.0.dist-info").mkdir()
    (tmp_path / "looks-1.0.dist-info/METADATA").write_text("Metadata-Version: 2.1\nName: looks\nVersion: 1.0\n")
    (tmp_path / "looks-1.0.dist-info/entry_points.txt").write_text("[genexp.evaluators]\ninspect = looks:Looks\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert type(build_evaluators({"mine": {"type": "inspect", "data": {}}})["mine"]).__name__ == "Looks"

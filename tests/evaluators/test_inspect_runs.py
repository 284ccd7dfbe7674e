"""Inspect's tasks on real models: in training, on sharded ranks, and against Inspect's own provider."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import transformers

from genexp.core.requests import Answer
from genexp.data import generated
from genexp.runs import recovery
from genexp.runs.folder import RunFolder
from tests.support.agents import TASKS, Scripted, inspect_task, scripted_result
from tests.support.commands import command
from tests.support.docs import commands_in, save_files
from tests.support.jobs import SHARDED, composed, run
from tests.support.models import evaluated

pytestmark = [pytest.mark.slow, pytest.mark.reference]

WORDS = ["ant", "bee", "cat", "dog", "eel"]
FLIP = {
    "type": "function",
    "function": {"name": "flip", "description": "Reverse", "parameters": {"properties": {"word": {"type": "string"}}}},
}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|endoftext|>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
EVALUATORS = {
    "greedy": inspect_task("flips"),
    "sampled": inspect_task("flips", limit=3, epochs=3, generate={"do_sample": True, "temperature": 1.3}, bootstrap=20),
    "single": inspect_task("flips", limit=1, bootstrap=0),  # On two ranks, one has no sample.
}


def conversation(word):
    call = {"type": "function", "function": {"name": "flip", "arguments": {"word": word}}}
    turns = [("user", word), ("assistant", ""), ("tool", word[::-1]), ("assistant", word[::-1])]
    messages = [{"role": role, "content": content} for role, content in turns]
    messages[1]["tool_calls"] = [call]
    return {"messages": messages, "tools": [FLIP]}


def logged(folder, name, step):
    """The header and the samples of an Inspect log, which is a zip file of JSON."""
    import zipfile_zstd  # noqa: F401 (Inspect brings it, and it teaches zipfile the log's compression)

    with zipfile.ZipFile(folder.own_log_path(name, step)) as archive:
        samples = [json.loads(archive.read(name)) for name in archive.namelist() if name.startswith("samples/")]
        return json.loads(archive.read("header.json")), samples


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tiny model that has learnt five conversations by heart, on one rank."""
    home = tmp_path_factory.mktemp("home")
    job = {
        "model": {"name": "generated:gpt2", "chat_template": TEMPLATE},
        "data": {"rows": list(map(conversation, WORDS)), "messages": "messages", "tools": "tools"},
        "trainer": {"max_steps": 150, "eval_steps": 150, "learning_rate": 1e-2, "per_device_train_batch_size": 5},
        "launch": {"device": "cpu"},
        "wandb": {"mode": "disabled"},
        "select": "greedy/includes/accuracy",
        "eval": EVALUATORS | {name: EVALUATORS[name] | {"every": "end"} for name in ("sampled", "single")},
    }

    def move_home():
        os.environ.update(HOME=str(home), XDG_DATA_HOME=str(home), XDG_CACHE_HOME=str(home))
        os.chdir(home)

    return run(tmp_path_factory.mktemp("trained"), base=job, before=move_home), home


@pytest.fixture(scope="module")
def on_two_ranks(trained, tmp_path_factory):
    job = {"mode": "eval", "model": {"name": str(trained[0] / "model")}, "eval": EVALUATORS}
    settings = {"launch": {"device": "cpu"}, "wandb": {"mode": "disabled"}, "fsdp": {"eval_weights": "sharded"}}
    return run(tmp_path_factory.mktemp("sharded"), SHARDED, settings, base=job, ranks=2)


def test_the_score_rises_as_the_model_learns_to_call_the_tool(trained):
    folder, _ = trained
    assert [folder.latest_metrics(step)["eval/greedy/includes/accuracy"] for step in (0, 150)] == [0, 1]
    assert folder.results()["best"]["step"] == 150
    replies = [sample["transcript"][2] for sample in folder.samples("greedy", 150)]
    assert replies == [{"role": "tool", "name": "flip", "content": word[::-1]} for word in WORDS]


def test_the_tasks_file_is_in_the_provenance_and_nothing_is_written_elsewhere(trained):
    folder, home = trained
    assert any(name.endswith(TASKS.name) for name in folder.results()["provenance"]["code"])
    assert [path for path in home.rglob("*") if "inspect" in path.name or path.name == "logs"] == []


@pytest.mark.parametrize("name", EVALUATORS)
def test_one_rank_and_two_sharded_ones_agree(trained, on_two_ranks, name):
    folder, _ = trained
    assert on_two_ranks.results()["sharded"]
    assert [sample | {"seen_in_training": True} for sample in on_two_ranks.samples(name, 0)] == folder.samples(
        name, 150
    )

    def scores(run_folder):
        metrics = run_folder.latest_metrics()
        return {
            key: value for key, value in metrics.items() if key.startswith((f"eval/{name}/inc", f"eval/{name}/let"))
        }

    assert scores(on_two_ranks).items() <= scores(folder).items()
    assert f"eval/{name}/letters/low/largest_third" in scores(on_two_ranks)


def test_each_epoch_is_sampled_afresh(on_two_ranks):
    first_word = [json.dumps(sample["transcript"]) for sample in on_two_ranks.samples("sampled", 0)]
    assert len(set(first_word)) > 3


def test_the_log_has_every_ranks_samples_and_the_merged_scores(on_two_ranks):
    header, samples = logged(on_two_ranks, "sampled", 0)
    assert sorted((sample["id"], sample["epoch"]) for sample in samples) == [
        (i, e) for i in (1, 2, 3) for e in (1, 2, 3)
    ]
    assert header["status"] == "success"
    accuracy = header["results"]["scores"][0]["metrics"]["accuracy"]["value"]
    assert accuracy == on_two_ranks.latest_metrics()["eval/sampled/includes/accuracy"]


def test_a_resume_sets_aside_the_log_of_a_step_that_it_does_again(trained, tmp_path):
    folder = RunFolder(shutil.copytree(trained[0].path, tmp_path / "run"))
    recovery.rewind(folder, recovery.Restart(events=folder.events()[:1]))
    assert [path.name for path in (folder / "samples/greedy").glob("*.eval")] == ["step-0.eval"]
    assert (folder / "set_aside/1/samples/greedy/step-150.eval").is_file()


def test_compare_pairs_the_samples_of_two_steps(trained, tmp_path):
    folder, _ = trained
    output = command("compare", f"{folder.path}@0", f"{folder.path}@150", cwd=tmp_path)
    assert "greedy, 5 paired examples" in output
    assert re.search(r"includes/accuracy +0.0000 +1.0000 +1.0000 .* to ", output)


def inspect_command(*arguments, cwd):
    environment = os.environ | {"XDG_DATA_HOME": str(cwd)}
    program = Path(sys.executable).with_name("inspect")
    return subprocess.run([program, *arguments], cwd=cwd, env=environment, check=True, capture_output=True).stdout


def test_scores_equal_those_of_inspects_own_provider(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    shutil.copy(TASKS, tmp_path)
    options = ["--model", f"hf/{name}", "-M", "do_sample=false", "-M", "dtype=float32", "--max-connections", "5"]
    quiet = ["--log-format", "json", "--display", "none", "--ctl-server", "false"]
    inspect_command("eval", f"{TASKS.name}@talk", *options, *quiet, cwd=tmp_path)
    theirs = json.loads(next((tmp_path / "logs").glob("*_talk_*.json")).read_text())

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ours = evaluated(model, inspect_task("talk", bootstrap=0), transformers.AutoTokenizer.from_pretrained(name))
    for sample, expected in zip(ours.samples, theirs["samples"], strict=True):
        assert [turn["content"] for turn in sample["transcript"]] == [turn["content"] for turn in expected["messages"]]
    expected = {}
    for score in theirs["results"]["scores"]:
        path = "/".join(dict.fromkeys((score["scorer"], score["name"])))
        expected |= {f"{path}/{key}": metric["value"] for key, metric in score["metrics"].items()}
    assert len(expected) == 8
    assert {key: value for key, value in ours.metrics.items() if "/" in key} == expected


def test_the_pages_command_leaves_a_log_that_inspect_opens(tmp_path):
    save_files("docs/agents.md", tmp_path)
    (arguments,) = commands_in("docs/agents.md")
    tiny = ["model.name=generated:gpt2", "+model.config.n_positions=512", "launch.device=cpu", "wandb.mode=disabled"]
    assert "match/accuracy" in command(*arguments, *tiny, cwd=tmp_path)
    (listed,) = json.loads(inspect_command("log", "list", "--json", "--log-dir", "runs/sums/samples", cwd=tmp_path))
    log = json.loads(inspect_command("log", "dump", listed["name"], cwd=tmp_path))
    assert [sample["target"] for sample in log["samples"]] == ["8", "16", "24", "32"]


def test_the_shipped_tasks_tools_give_the_replies_that_are_trained_on():
    config = composed("+experiment=agent")
    conversations = {row.values["question"]: row.values for row in generated.rows(config.data.path, "validation", 0)}

    def teacher(request):
        row = conversations[request.messages[0]["content"]]
        taught = row["messages"][: len(request.messages) + 1]
        assert [turn["content"] for turn in request.messages] == [turn["content"] for turn in taught[:-1]]
        calls = tuple(call["function"] for call in taught[-1].get("tool_calls", ()))
        return Answer(taught[-1]["content"], tool_calls=calls)

    result = scripted_result(config.eval["agent"] | {"limit": 4}, Scripted(teacher))
    assert result.metrics[config.objective.metric] == 1
    assert [len(sample["transcript"]) for sample in result.samples] == [6] * 4

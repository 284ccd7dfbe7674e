"""`evaluate --serve`. A stand-in server has the faults, and `transformers serve` shows that it works."""

import json
import os
import shlex
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from genexp.app import checkpoint_export, evaluate_command, server_process
from genexp.app.checkpoint_queue import CheckpointQueue
from genexp.app.server_command import api_key_in, filled_in, parse_command, without_secrets
from genexp.core.errors import GenexpError
from genexp.models.checkpoint import write_info
from genexp.runs import checkpoints, resume
from genexp.runs.added_scores import AddedScores
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from tests.support.commands import command, started
from tests.support.docs import commands_in
from tests.support.jobs import EVALUATORS, HELD_OUT, ROOT, run, wait_until
from tests.support.models import plain_nll
from tests.support.weights import curve

pytestmark = pytest.mark.slow

KEY = "sk-" + "a1B2c3D4" * 4
STAND_IN = [sys.executable, "-S", str(ROOT / "tests/support/stand_in_server.py"), "{model}", "{port}", "notes"]
JOB = {
    "model": {"lora": True},
    "trainer": {"max_steps": 6, "save_steps": 2, "eval_steps": 2, "save_total_limit": 2, "learning_rate": 0.02},
    **EVALUATORS,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A LoRA run with checkpoints of steps 4 and 6. That of step 2 has been rotated away."""
    return run(tmp_path_factory.mktemp("trained"), JOB)


@pytest.fixture
def copy(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("GENEXP_CACHE", str(tmp_path / "cache"))
    return RunFolder(shutil.copytree(trained.path, tmp_path / "run"))


def serve(*options):
    return ["evaluate", "run", "--serve", shlex.join([*STAND_IN, *options]), "model.concurrency=1", "model.retries=0"]


def noted(folder, key):
    lines = (folder / "notes").read_text().splitlines() if (folder / "notes").exists() else []
    return [note[key] for note in map(json.loads, lines) if key in note]


def left_behind(folder):
    pids = [pid for pids in noted(folder, "pids") for pid in pids]
    assert pids
    return [pid for pid in pids if psutil.pid_exists(pid)] + list(folder.rglob(".export"))


def test_each_step_is_scored_by_its_own_server_and_kept_apart(tmp_path, trained, copy):
    options = ["--api-key", KEY, '{"a": 1}', "; touch pwned"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "2,3"}
    output = command(*serve(*options), "--watch", "--steps", "0,all", cwd=tmp_path, env=environment)
    record, weights = AddedScores.of(copy), noted(tmp_path, "weights")
    assert len(set(weights)) == 3
    answers = [{sample.prediction for sample in copy.samples("dates_served", step)} for step in (0, 4, 6)]
    assert answers == [{checksum} for checksum in weights]
    assert noted(tmp_path, "options") == [options] * 3
    assert noted(tmp_path, "variables")[0] == {"CUDA_VISIBLE_DEVICES": "2,3", "RANK": None}
    assert not left_behind(tmp_path)

    assert "The checkpoint of step 2 was removed before it could be scored" in output
    assert "Steps [2] lack" in output
    assert "left out, and needs an `evaluate` without --serve: eval.heldout: needs log-likelihoods" in output
    assert {name for event in record.events() for name in event.evaluators} == {"dates_served"}
    assert (copy.events(), copy.results()) == (trained.events(), trained.results())
    assert "{model} {port} notes --api-key '<redacted>'" in record.served()["dates_served"]["steps"]["4"]["command"]
    assert "eval/dates_served/exact_match" in (copy / "report.html").read_text()
    assert "Options:" in (record / "logs/server.log").read_text()
    assert not [path for path in copy.path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert KEY not in output

    # A plain `evaluate` leaves the server's evaluator alone, and `rescore` keeps the mark on what it makes of it.
    request = evaluate_command.parse_request("all", watch=False)
    assert list(evaluate_command.config_to_evaluate(copy, request)["eval"]) == ["heldout", "dates"]
    command("rescore", "run", "eval.bleu_served.type=text_overlap", cwd=tmp_path)
    assert [sample.prediction for sample in copy.samples("bleu_served", 6)] == weights[2:] * 7
    assert record.served()["bleu_served"]["steps"] == record.served()["dates_served"]["steps"]


@pytest.mark.parametrize(
    ("fault", "messages"),
    [("dies", ["exited with status 3", "CUDA out of memory"]), ("breaks", ["stopped answering", "engine is dead"])],
)
def test_a_server_that_fails_midway_is_shown_and_gives_no_score(tmp_path, copy, fault, messages):
    output = command(*serve(fault), "eval.heldout=null", cwd=tmp_path, status=1)
    assert [message for message in messages if message not in output] == []
    assert (AddedScores.of(copy).events(), left_behind(tmp_path)) == ([], [])


def test_it_cleans_up_however_it_is_stopped_and_pays_for_no_row_twice(tmp_path, copy):
    arguments = [*serve(), "--steps", "last", "eval.heldout=null"]
    (tmp_path / "hang").touch()
    with started(*arguments, cwd=tmp_path) as job:
        wait_until(lambda: noted(tmp_path, "hangs"))
        os.killpg(job.pid, signal.SIGINT)
        assert (job.wait(60), left_behind(tmp_path)) == (130, [])
    with started(*arguments, cwd=tmp_path) as job:
        wait_until(lambda: len(noted(tmp_path, "hangs")) == 2)
        job.kill()
        wait_until(lambda: not left_behind(tmp_path) and not AddedScores.of(copy).is_locked(), seconds=60)
    (tmp_path / "hang").unlink()
    command(*arguments, cwd=tmp_path)
    assert sorted(noted(tmp_path, "asked")) == sorted(sample.prompt for sample in copy.samples("dates_served", 6))


def test_rows_that_the_server_refused_are_asked_again_by_the_next_command(tmp_path, copy):
    arguments, record = [*serve(), "--steps", "last", "eval.heldout=null"], AddedScores.of(copy)
    (tmp_path / "refuse").touch()
    assert "Steps [6] lack" in command(*arguments, cwd=tmp_path)
    assert curve(record, "dates_served/failed") == {6: 2 / 7}
    (tmp_path / "refuse").unlink()
    command(*arguments, cwd=tmp_path)
    assert ([event["eval/dates_served/failed"] for event in record.events()], len(noted(tmp_path, "asked"))) == ([0], 7)


@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [
        (["crashes"], 60, "(?s)exited with status 1.*No such architecture"),
        (["silent", "stubborn"], 1, "didn't answer at .* in launch.timeout, 1 seconds"),
    ],
)
def test_a_server_that_never_answers_is_ended_with_its_workers(tmp_path, monkeypatch, fault, timeout, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(server_process, "_GRACE_SECONDS", 0.5)
    record = AddedScores.of(RunFolder(tmp_path))
    (record / "logs").mkdir(parents=True)
    with server_process.server_process(record) as server:
        server.folder.mkdir()
        (server.folder / "model.safetensors").touch()
        monkeypatch.setattr(server_process, "_answers", lambda port: wait_until(lambda: noted(tmp_path, "pids")))
        with pytest.raises(GenexpError, match=message):
            server.start([*STAND_IN, *fault], os.environ, server.folder, timeout)
    assert not left_behind(tmp_path)


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_checkpoint_that_is_rotated_during_its_export(tmp_path, copy, monkeypatch, caplog, has_hard_links):
    checkpoint, export = checkpoints.complete_checkpoints(copy.path)[0], checkpoint_export.export_checkpoint

    def rotate_and_export(*arguments, **options):
        checkpoints.prune(copy.path, 1, None)
        export(*arguments, **options)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(checkpoint_export, "export_checkpoint", rotate_and_export)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", refuse)
    folder = tmp_path / "export/model"
    assert checkpoint_export.export_if_whole(checkpoint, parse_config(copy.config()), folder) == has_hard_links
    assert ("Step 4 is not scored, since its checkpoint was removed" in caplog.text) != has_hard_links
    if has_hard_links:  # The adapter is merged in: the plain model has the loss that the run measured.
        assert not (folder / "adapter_config.json").exists()
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        sample = copy.samples("heldout", 4)[0]
        prompt, whole = (tokenizer.encode(text) for text in (sample.prompt, f"{sample.prompt} {sample.references[0]}"))
        with torch.no_grad():
            assert plain_nll(model, whole, len(whole) - len(prompt)) == pytest.approx(sample["nll"], rel=1e-4)


def test_a_step_that_was_rotated_and_is_scored_or_not_asked_for_is_no_loss(copy, caplog):
    evaluators = parse_config(copy.config()).evaluators
    for steps, wanted in [("all", evaluators), ("last", {"new": evaluators["dates"]})]:
        list(CheckpointQueue(copy, wanted, evaluate_command.parse_request(steps, watch=True)))
    assert "removed" not in caplog.text


def test_step_0_is_built_anew_if_its_checkpoint_is_rotated_before_it_is_scored(copy):
    first = copy / "checkpoints/checkpoint-0"
    first.mkdir()
    write_info(first, {"step": 0})
    evaluators = {"new": parse_config(copy.config()).evaluators["dates"]}
    queue = iter(CheckpointQueue(copy, evaluators, evaluate_command.parse_request("all", watch=False)))
    assert next(queue).checkpoint.step == 0
    shutil.rmtree(first)
    assert [(to_score.step, to_score.checkpoint.step) for to_score in queue] == [(0, 4), (4, 4), (6, 6)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sleep {port}", "needs {model}"),
        ("sleep {model}", "needs {port}"),
        ("sleep '{model} {port}", "can't be split"),
        ("no-such-server {model} {port}", "there is no program 'no-such-server'"),
        ("A=1 sleep {model} {port}", "put `env` before a variable"),
    ],
)
def test_a_command_that_cannot_work_is_refused(text, message):
    with pytest.raises(GenexpError, match=f"--serve: .*{message}"):
        parse_command(text)


def test_a_path_stays_one_argument_and_a_key_stays_secret():
    arguments = parse_command("env HF_TOKEN=abc sleep --model={model} --api-key=xyz {port}")
    assert filled_in(arguments, Path("a b/{port}"), 80)[3:] == ["--model=a b/{port}", "--api-key=xyz", "80"]
    assert (api_key_in(arguments), without_secrets(arguments).count("<redacted>")) == ("xyz", 2)


@pytest.mark.parametrize("option", ["--api-key xyz", "--api-key='xyz'", "--api-key $SERVE_KEY"])
def test_a_key_inside_a_shells_script_is_followed_and_stays_secret(monkeypatch, option):
    monkeypatch.setenv("SERVE_KEY", "xyz")
    arguments = parse_command(f'sh -c "export HF_TOKEN=abc; vllm serve {{model}} {option} --port {{port}}"')
    shown = without_secrets(arguments)
    assert (api_key_in(arguments), "xyz" in shown, "abc" in shown) == ("xyz", False, False)
    assert "; vllm serve {model} --api-key" in shown


def test_a_program_may_lie_under_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path(sys.executable).parent))
    assert parse_command(f"~/{Path(sys.executable).name} {{model}} {{port}}")[0] == sys.executable


@pytest.mark.parametrize(
    ("section", "changes", "message"),
    [
        ("model", {"concurrency": 0}, "model.concurrency: must be 1 or more"),
        ("model", {"dtype": "bfloat16"}, "can't change model.dtype"),
        ("eval", {"dates_served": {"type": "perplexity", "data": HELD_OUT}}, "dates_served, which is taken"),
    ],
)
def test_overrides_that_do_not_fit_are_refused(copy, section, changes, message):
    values, request = resume.saved_config(copy), evaluate_command.parse_request("all", False, shlex.join(STAND_IN))
    with pytest.raises(GenexpError, match=message):
        evaluate_command.as_evaluation(copy, values | {section: values[section] | changes}, request)


@pytest.mark.reference
def test_transformers_serve_scores_three_checkpoints_of_a_live_run(tmp_path):
    """The run's callback holds it at each checkpoint until that has been scored, so each is then rotated away."""
    (tmp_path / "patient.py").write_text(
        "import pathlib, transformers\n"
        "from tests.support.jobs import wait_until\n"
        "class Patient(transformers.TrainerCallback):\n"
        "    def on_save(self, args, state, control, **_):\n"
        "        wait_until(pathlib.Path(f'runs/a/samples/dates_served/step-{state.global_step}.jsonl').exists, 400)\n"
    )
    training = ["+experiment=smoke", "launch.device=cpu", "fsdp=none", "wandb.mode=disabled", "hydra.run.dir=runs/a"]
    training += ["trainer.max_steps=30", "trainer.eval_steps=10", "trainer.save_steps=10", "trainer.save_total_limit=1"]
    training += ["trainer.callbacks=[patient.py:Patient]", "eval.dates.data.limit=8", "select=null"]
    (arguments,) = (words for words in commands_in("docs/long-runs.md") if "--serve" in words)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    live = RunFolder(tmp_path / "runs/a")
    with started(*training, cwd=tmp_path) as job:
        wait_until(lambda: live.sample_steps("dates"))
        command(*arguments, cwd=tmp_path, env=environment, timeout=900)
        assert job.wait(60) == 0
    assert live.sample_steps("dates_served") == [10, 20, 30]
    served, local = (
        [[sample.prediction for sample in live.samples(name, step)] for step in (10, 20, 30)]
        for name in ("dates_served", "dates")
    )
    assert served == local
    assert served[0] != served[1] != served[2]
    assert not list(tmp_path.rglob(".export"))

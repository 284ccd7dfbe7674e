"""A resumed run is the run that would have been."""

import json
import os
import shutil
import signal

import pytest
import torch

from genexp.core import files, ranks
from genexp.core.errors import GenexpError
from genexp.runs import checkpoints, resume
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from tests.support.jobs import EVALUATORS, OVERFITTING, SHARDED, TINY_JOB, merged, run
from tests.support.weights import assert_same_weights, losses, without_timings

JOB = merged(OVERFITTING, SHARDED, {"early_stopping": {"patience": 3}})
RESUME = {"resume": "auto"}


def killed_at(target, call, number=signal.SIGKILL):
    """Ranks send themselves a real signal when they reach `target` for the `call`-th time."""

    def arrange():
        from genexp.backends.handle import ModelHandle
        from genexp.models import saved_weights
        from genexp.training.run_callback import RunCallback
        from genexp.training.trainer import RunTrainer

        owner, name = {
            "step": (RunTrainer, "training_step"),
            "evaluation": (ModelHandle, "loglikelihood"),
            "save": (saved_weights, "save_optimizer"),
            "after logging an evaluation": (RunCallback, "_stop_requested"),
            "export": (RunCallback, "run_final_evaluators"),
        }[target]
        original, calls = getattr(owner, name), []

        def counted(*args, **kwargs):
            calls.append(None)
            if len(calls) == call:
                os.kill(os.getpid(), number)
            return original(*args, **kwargs)

        setattr(owner, name, counted)

    return arrange


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return run(tmp_path_factory.mktemp("whole"), base=JOB, ranks=2)


def assert_same_run(resumed, whole):
    assert_same_weights(resumed, whole)
    assert list(map(without_timings, resumed.events())) == list(map(without_timings, whole.events()))
    last, expected = (checkpoints.complete_checkpoints(job.path)[-1] for job in (resumed, whole))
    assert (last.step, last.info["selection"]) == (expected.step, expected.info["selection"])
    assert resumed.results()["best"]["step"] == whole.results()["best"]["step"]
    assert resumed.sample_steps("heldout") == whole.sample_steps("heldout")


@pytest.mark.parametrize(
    ("target", "call"),
    [
        ("step", 6),
        ("step", 4),  # an epoch has three steps
        ("evaluation", 1),
        ("evaluation", 4),
        ("after logging an evaluation", 7),
        ("save", 5),
        ("export", 1),
    ],
)
@pytest.mark.reference
def test_a_killed_run_resumes_exactly(tmp_path, uninterrupted, target, call):
    with pytest.raises(GenexpError, match="exit status -9"):
        run(tmp_path, base=JOB, ranks=2, before=killed_at(target, call))
    assert not (tmp_path / "results.json").exists()
    assert_same_run(run(tmp_path, RESUME, base=JOB, ranks=2), uninterrupted)
    assert uninterrupted.results()["stopped_early"]


def test_sigterm_on_one_rank_saves_at_the_next_step(tmp_path, uninterrupted):
    rarely = {"trainer": {"save_steps": 100}}
    with pytest.raises(GenexpError, match="exit status 143"):
        run(tmp_path, rarely, base=JOB, ranks=2, before=lambda: ranks.rank() and killed_at("step", 4, signal.SIGTERM)())
    assert checkpoints.complete_checkpoints(tmp_path)[-1].step == 4
    assert_same_run(run(tmp_path, rarely, RESUME, base=JOB, ranks=2), uninterrupted)


def test_a_damaged_checkpoint_is_never_picked(tmp_path, uninterrupted):
    with pytest.raises(GenexpError):
        run(tmp_path, base=JOB, ranks=2, before=killed_at("step", 6))
    shard = next((tmp_path / "checkpoints/checkpoint-5/weights").glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[:100])
    assert_same_run(run(tmp_path, RESUME, base=JOB, ranks=2), uninterrupted)


def test_resuming_on_other_ranks_keeps_the_global_batch(tmp_path, capfd):
    job = merged(TINY_JOB, SHARDED, {"trainer": {"max_steps": 8, "save_steps": 2, "per_device_train_batch_size": 6}})
    whole = run(tmp_path / "whole", base=job, ranks=2)
    with pytest.raises(GenexpError):
        run(tmp_path / "2", base=job, ranks=2, before=killed_at("step", 4))
    for count, layer in ((1, {"fsdp": {"strategy": "none"}}), (3, {})):
        shutil.copytree(tmp_path / "2", tmp_path / str(count))
        resumed = run(tmp_path / str(count), RESUME, layer, base=job, ranks=count)
        assert losses(resumed) == pytest.approx(losses(whole), rel=1e-5)
        assert (
            f"global batch of 12 on 2 ranks, and this run has {count} ranks" in (resumed / "logs/rank0.log").read_text()
        )


def test_a_finished_run_can_train_longer(tmp_path):
    constant = {"trainer": {"lr_scheduler_type": "constant", "save_steps": 2}}
    longer = {"trainer": {"max_steps": 6}}
    run(tmp_path / "a", constant)
    assert_same_weights(run(tmp_path / "a", constant, longer, RESUME), run(tmp_path / "b", constant, longer))


def test_a_finished_run_is_never_redone(tmp_path):
    done = run(tmp_path)
    elsewhere = merged(TINY_JOB, RESUME, {"wandb": {"project": "other"}, "launch": {"nproc": 2}})
    assert resume.is_done(done, parse_config(elsewhere))
    with pytest.raises(GenexpError, match="finished at step 4 with no checkpoint there"):
        run(tmp_path, RESUME, {"trainer": {"max_steps": 6}})
    assert done.results()["step"] == 4


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_schedule_that_follows_the_metric_resumes_exactly(tmp_path, number):
    plateau = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}}
    often = {"often": OVERFITTING["eval"]["heldout"] | {"every": 3}}
    job = merged(OVERFITTING, {"trainer": plateau | {"max_steps": 8}, "eval": often})
    with pytest.raises(GenexpError, match="exit status"):
        run(tmp_path / "a", base=job, before=killed_at("step", 5 if number == signal.SIGKILL else 4, number))
    whole = run(tmp_path / "b", base=job)
    assert_same_run(run(tmp_path / "a", RESUME, base=job), whole)
    rates = [event["train/learning_rate"] for event in whole.events() if "train/loss" in event]
    assert rates == pytest.approx([5e-3] * 4 + [5e-4] * 2 + [5e-5] * 2)


def test_lora_resumes_exactly(tmp_path):
    job = merged(TINY_JOB, SHARDED, {"model": {"lora": True}, "trainer": {"save_steps": 1}})
    with pytest.raises(GenexpError):
        run(tmp_path / "a", base=job, ranks=2, before=killed_at("step", 3))
    assert_same_weights(run(tmp_path / "a", RESUME, base=job, ranks=2), run(tmp_path / "b", base=job, ranks=2))


def test_changed_data_and_config_are_refused_by_name(tmp_path):
    train, test = tmp_path / "train.txt", tmp_path / "test.txt"
    for path in (train, test):
        path.write_text("some text\n")
    job = TINY_JOB | {
        "data": {"path": str(train)},
        "eval": {"own": {"type": "perplexity", "data": {"path": str(test)}}},
    }
    done = run(tmp_path / "run", {"trainer": {"save_steps": 2}}, base=job)
    before = done.events(), done.results()
    with pytest.raises(GenexpError, match=r"trainer.learning_rate \(0.003 -> 1.0\)"):
        run(done.path, RESUME, {"trainer": {"learning_rate": 1.0}}, base=job)
    for path, key in ((train, "data"), (test, "eval.own.data")):
        path.write_text("same size\n")
        with pytest.raises(GenexpError, match=f"the content of {key} has changed"):
            run(done.path, RESUME, base=job)
        path.write_text("some text\n")
    assert (done.events(), done.results()) == before


def test_a_run_is_never_overwritten_unasked_or_shared(tmp_path):
    done = run(tmp_path, EVALUATORS)
    with pytest.raises(GenexpError, match="already holds a run"):
        run(tmp_path)
    with done.lock(), pytest.raises(GenexpError, match="in use by a running job"):
        run(tmp_path, RESUME)
    with pytest.raises(GenexpError, match="which this run reads"):
        run(tmp_path, {"overwrite": True, "model": {"name": str(done / "model")}})
    assert done.sample_steps("dates") == [0, 4]
    assert run(tmp_path, {"overwrite": True}).sample_steps("dates") == []


def test_a_non_finite_loss_leaves_the_last_checkpoint_whole(tmp_path):
    def poison():
        from genexp.training.trainer import RunTrainer

        step = RunTrainer.training_step

        def poisoned(self, model, *args):
            if self.state.global_step == 3 and ranks.rank() == 1:
                model.transformer.ln_f.register_forward_hook(lambda _, __, output: output * torch.nan)
            return step(self, model, *args)

        RunTrainer.training_step = poisoned

    with pytest.raises(GenexpError, match="the loss is nan at step 4.*checkpoint of step 2 is intact"):
        run(tmp_path, SHARDED, {"trainer": {"save_steps": 2}}, ranks=2, before=poison)
    assert [checkpoint.step for checkpoint in checkpoints.complete_checkpoints(tmp_path)] == [2]


@pytest.mark.reference
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, uninterrupted):
    def fill_the_disk():
        import resource

        from genexp.models import saved_weights

        save = saved_weights.save_weights

        def save_with_no_room(model, path):
            if "checkpoint-3" in path.name:  # writes past this size now fail, as on a full disk
                resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
            save(model, path)

        saved_weights.save_weights = save_with_no_room

    one = {"trainer": {"save_total_limit": 1}}
    with pytest.raises(GenexpError, match="Is the disk full.*checkpoint of step 2 is intact"):
        run(tmp_path, one, base=JOB, ranks=2, before=fill_the_disk)
    assert_same_run(run(tmp_path, one, RESUME, base=JOB, ranks=2), uninterrupted)


def test_an_evaluator_with_a_bad_last_row_fails_before_step_1(tmp_path):
    path = tmp_path / "test.jsonl"
    path.write_text('{"text": "fine"}\n' * 500 + '{"text": ""}\n')
    with pytest.raises(GenexpError, match=r"eval.late: .*test.jsonl, line 501: `text` is empty"):
        run(tmp_path / "run", {"eval": {"late": {"type": "perplexity", "every": "end", "data": {"path": str(path)}}}})
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": files.FORMAT_VERSION + 1}))
    with pytest.raises(GenexpError, match="Upgrade genexp"):
        RunFolder(tmp_path).manifest()

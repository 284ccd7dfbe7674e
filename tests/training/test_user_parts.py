"""The user's own model, Trainer, callbacks, optimizer and loss."""

import shutil

import pytest

from genexp.core.errors import GenexpError
from tests.support.jobs import EVALUATORS, ROOT, SHARDED, TINY_JOB, forbid_loading, run
from tests.support.weights import assert_same_weights, curve, losses

OWN = f"{ROOT}/tests/support/own_parts.py"
SGD = {"_target_": "torch.optim.SGD", "momentum": 0.9}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    trainer = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 0.1, "max_steps": 3}
    return run(tmp_path_factory.mktemp("plain"), {"trainer": trainer | {"per_device_train_batch_size": 8}})


@pytest.mark.parametrize(
    "own",
    [
        {"_target_": f"{OWN}:Scaled", "factor": 2},
        {"loss": {"_target_": f"{OWN}:scaled_loss", "factor": 2}},
        {"_target_": f"{OWN}:Summing"},
    ],
    ids=["trainer", "loss", "count"],
)
def test_twice_the_loss_at_half_the_rate_takes_the_same_steps(tmp_path, plain, own):
    trainer = {"optimizer": "torch.optim.SGD", "max_grad_norm": 0, "learning_rate": 0.05, "max_steps": 3}
    done = run(tmp_path, SHARDED, {"trainer": trainer | own}, ranks=2)
    assert losses(done) == pytest.approx([2 * loss for loss in losses(plain)], rel=1e-5)
    assert_same_weights(done, plain, atol=1e-6)


def test_a_callback_hears_once_that_the_trainer_is_built(tmp_path):
    callback = {"_target_": f"{OWN}:Announcing", "file": str(tmp_path / "events")}
    run(tmp_path / "run", {"trainer": {"callbacks": [callback], "max_steps": 1}})
    assert (tmp_path / "events").read_text().splitlines() == ["init GPT2LMHeadModel", "train"]


def test_own_parts_run_on_every_rank_and_across_a_resume(tmp_path):
    layer = {
        "model": {"_target_": f"{OWN}:Tempered", "temperature": 1000},
        "trainer": {
            "save_steps": 2,
            "optimizer": SGD,
            "callbacks": [{"_target_": f"{OWN}:Counting", "folder": str(tmp_path)}],
        },
    }
    whole = run(tmp_path / "whole", SHARDED, EVALUATORS, layer, ranks=2)
    assert curve(whole, "heldout/perplexity")[4] == pytest.approx(257, rel=1e-3)  # so hot that all tokens are alike
    assert losses(whole) == pytest.approx([5.549] * 4, rel=1e-3)
    shutil.copytree(whole.path, tmp_path / "resumed", ignore=shutil.ignore_patterns("checkpoint-4", "results.json"))
    resumed = run(tmp_path / "resumed", SHARDED, EVALUATORS, layer, {"resume": "auto"}, ranks=2)
    assert_same_weights(resumed, whole)
    assert [(tmp_path / f"steps-{rank}").read_text() for rank in (0, 1)] == ["4", "4"]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"trainer": {"_target_": f"{OWN}:Scaled", "factr": 2}}, "trainer.factr: .*Did you mean 'factor'"),
        ({"trainer": {"callbacks": [f"{OWN}:Counting"]}}, r"trainer.callbacks\[0\].folder: is required"),
        ({"trainer": {"loss": f"{OWN}:scaled_loss"}}, "trainer.loss.factor: is required"),
        ({"trainer": {"optimizer": SGD | {"lr": 1}}}, "set trainer.learning_rate instead"),
        ({"model": {"_target_": f"{OWN}:Tempred"}}, "model._target_: .*Did you mean 'Tempered'"),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(tmp_path, layer, message):
    with pytest.raises(GenexpError, match=message):
        run(tmp_path, layer, before=forbid_loading)


def test_a_sampler_that_would_ignore_a_mixs_weights_is_refused(tmp_path):
    job = TINY_JOB | {"data": {"mix": [TINY_JOB["data"]] * 2}}
    with pytest.raises(GenexpError, match="trainer._target_: .*ignore the weights of data.mix"):
        run(tmp_path, {"trainer": {"_target_": f"{OWN}:InOrder"}}, base=job, before=forbid_loading)

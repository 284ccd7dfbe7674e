"""DPO and GRPO by config: TRL's own losses, and all that an SFT run has."""

import json
import math
import os
import signal

import peft
import pytest
import transformers

from genexp.core.errors import GenexpError
from tests.support.jobs import SHARDED, merged, run
from tests.support.ranks import on_ranks
from tests.support.stages import (
    DPO,
    GRPO,
    LETTERS,
    PAIRS,
    logged_by_trl,
    save_model_that_stops_early,
)
from tests.support.wandb_runs import wandb_records
from tests.support.weights import assert_same_weights, curve, losses, without_timings

pytestmark = pytest.mark.slow

JOBS = {"dpo": DPO, "grpo": GRPO}
KL = {"beta": 0.1}
METRICS = {"dpo": "dev/accuracy", "grpo": "dev/share_of_letters"}
QUESTIONS = [{"prompt": pair["prompt"], "choices": ["no", "aaa"], "label": 1} for pair in PAIRS]
CHOICES = {"rows": QUESTIONS, "prompt": "prompt", "choices": "choices", "label": "label"}
SAMPLED = {"max_new_tokens": 8, "do_sample": True, "num_return_sequences": 8}
SCORED = {
    "dpo": {
        "eval": {
            "dev": {
                "type": "multiple_choice",
                "data": CHOICES,
            }
        },
        "trainer": {"max_steps": 8, "per_device_train_batch_size": 2},
    },
    "grpo": {
        "eval": {"dev": {**LETTERS, "data": GRPO["data"], "generate": SAMPLED}},
        # Two steps share each batch of completions, and an epoch has six steps.
        "trainer": {
            "max_steps": 12,
            "eval_steps": 12,
            "num_iterations": 2,
            "num_generations": 64,
            "per_device_train_batch_size": 64,
            "beta": 0.01,
            "learning_rate": 2e-2,
            "lr_scheduler_type": "constant",
            "activation_checkpointing": False,
        },
        "fsdp": {"eval_weights": "sharded"},
    },
}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_model_that_stops_early(tmp_path_factory.mktemp("model"))


def figures(done, name):
    return [event[f"train/{name}"] for event in done.events() if f"train/{name}" in event]


def assert_same_figures(done, expected):
    """Every figure that the script logged is a curve of the run, with the same values."""
    for name in expected[0].keys() - {"step", "step_time"}:
        values = [entry[name] for entry in expected if name in entry]
        assert figures(done, name) == pytest.approx(values, rel=1e-4, abs=1e-5), name
    assert len(set(losses(done))) > 3


@pytest.mark.parametrize(
    ("method", "options", "lora"),
    [
        ("dpo", {"loss_type": ["sigmoid", "sft"], "gradient_accumulation_steps": 2}, False),
        ("grpo", {"max_steps": 9, **KL}, False),  # An epoch has seven steps.
        pytest.param("dpo", {"max_length": 9}, True, marks=pytest.mark.reference),
        pytest.param("grpo", {"temperature": 0.7, "num_iterations": 2, **KL}, True, marks=pytest.mark.reference),
        pytest.param("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 2}, False, marks=pytest.mark.reference),
    ],
)
def test_every_step_equals_a_plain_trl_scripts(tmp_path, model_folder, method, options, lora):
    def script():
        adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
        more = {"peft_config": adapter} if lora else {}
        return logged_by_trl(method, model_folder, tmp_path / "trl", trainer_options=more, **options)

    (expected,) = on_ranks(1, script)
    done = run(tmp_path / "run", {"model": {"name": model_folder, "lora": lora}, "trainer": options}, base=JOBS[method])
    assert_same_figures(done, expected)


@pytest.fixture(scope="module", params=["dpo", "grpo"])
def sharded(request, tmp_path_factory, model_folder):
    """A job for two sharded ranks, and the folder of its uninterrupted run. It exports its last step."""
    method = request.param
    schedule = {"model": {"name": model_folder}, "trainer": {"eval_steps": 4, "save_steps": 7}}
    job = merged(JOBS[method], SHARDED, schedule, SCORED[method])
    return job, run(tmp_path_factory.mktemp(method), base=job, ranks=2)


def test_two_sharded_ranks_raise_the_metric(sharded):
    job, done = sharded
    scores = list(curve(done, METRICS[job["trainer"]["method"]]).values())
    assert done.results()["sharded"]
    assert scores[-1] > scores[0] + 0.3


def test_evaluators_keep_their_fast_paths(sharded):
    _, done = sharded
    lines = [line for line in (done / "logs/rank0.log").read_text().splitlines() if "eval.dev ran with" in line]
    assert lines
    assert all("packed" in line for line in lines), lines


def test_trls_changes_stay_out_of_the_export(sharded, model_folder):
    _, done = sharded
    assert json.loads((done / "model/config.json").read_text()).get("pad_token_id") is None
    assert transformers.AutoTokenizer.from_pretrained(done / "model").pad_token is None


def killed_in_step(step):
    def arrange():
        from genexp.training.trl_trainer import TrlRunTrainer

        take_step = TrlRunTrainer.training_step

        def killing(trainer, *args, **kwargs):
            if trainer.state.global_step + 1 == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return take_step(trainer, *args, **kwargs)

        TrlRunTrainer.training_step = killing

    return arrange


@pytest.mark.reference
def test_a_killed_run_resumes_exactly(tmp_path, sharded):
    """The checkpoint of step 7 is in a later epoch, and for GRPO between two steps that share their completions."""
    job, whole = sharded
    with pytest.raises(GenexpError, match="exit status -9"):
        run(tmp_path, base=job, ranks=2, before=killed_in_step(8))
    resumed = run(tmp_path, {"resume": "auto"}, base=job, ranks=2)
    assert_same_weights(resumed, whole)
    for event, expected in zip(resumed.events(), whole.events(), strict=True):
        assert without_timings(event | {"train/step_time": 0}) == without_timings(expected | {"train/step_time": 0})


@pytest.mark.reference
@pytest.mark.parametrize("fsdp", ["none", "shard_grad_op"])
def test_the_reference_of_a_continued_adapter_is_that_adapter(tmp_path, fsdp):
    """DPO's first loss is log 2 only if the model equals its reference. This adapter also trains a new token."""
    first = run(tmp_path / "first", {"model": {"lora": True, "added_tokens": ["aaa"]}}, base=DPO)
    job = merged(
        DPO, {"model": {"name": str(first / "model")}, "fsdp": {"strategy": fsdp}, "trainer": {"max_steps": 2}}
    )
    second = run(tmp_path / "second", base=job)
    precomputed = run(tmp_path / "precomputed", {"trainer": {"precompute_ref_log_probs": True}}, base=job)
    assert losses(first)[-1] < 0.65
    assert losses(second)[0] == pytest.approx(math.log(2)) != losses(second)[1]
    assert losses(precomputed) == pytest.approx(losses(second), rel=1e-4)


@pytest.mark.reference
def test_grpo_trains_a_sharded_adapter_in_bfloat16(tmp_path, model_folder):
    layer = {"model": {"name": model_folder, "lora": True}, "precision": "bf16", "trainer": {"max_steps": 2, **KL}}
    first, second = figures(run(tmp_path, SHARDED, layer, base=GRPO, ranks=2), "kl")
    assert first == 0 < second


@pytest.mark.reference
def test_a_mix_of_pairs_follows_its_weights(tmp_path):
    """Each token is a byte, so the count of tokens shows which pairs were trained on."""
    short, long = ({"prompt": "p" * length, "chosen": "a", "rejected": "b"} for length in (3, 13))
    mix = [{"rows": [short] * 14, "weight": 1}, {"rows": [long] * 2, "weight": 3}]
    done = run(tmp_path, {"data": {"rows": None, "mix": mix}, "trainer": {"max_steps": 4}}, base=DPO)
    assert figures(done, "num_tokens")[-1] == 2 * (4 * (3 + 2) + 12 * (13 + 2))


@pytest.mark.reference
def test_trls_figures_reach_wandb(tmp_path):
    done = run(tmp_path, {"wandb": {"mode": "offline"}, "trainer": {"max_steps": 2}}, base=DPO)
    logged = [record["item"].get("train/rewards/margins") for record in wandb_records(done)["history"]]
    assert logged == pytest.approx(figures(done, "rewards/margins"))
    assert len(logged) == 2

"""Whole training runs on real ranks."""

import json

import peft
import pytest
import torch
import transformers

from genexp.core.errors import GenexpError
from genexp.models.tiny import tiny_model, tiny_tokenizer
from tests.support.jobs import EVALUATORS, HELD_OUT, SHARDED, TINY_JOB, run
from tests.support.models import causal_model, plain_generations
from tests.support.weights import assert_same_weights, curve, exported_weights, losses, sampled

PAIRS = [{"q": f"question {'x' * number}", "a": "answer"[: 1 + number % 6] * (1 + number % 3)} for number in range(12)]
PAIR_JOB = {**TINY_JOB, "data": {"rows": PAIRS, "prompt": "q", "target": "a"}}
DROPOUT = {"model": {"config": {"resid_pdrop": 0.2}}}


def batch(size, accumulation=1):
    return {"trainer": {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}}


@pytest.fixture(scope="module")
def lively_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    causal_model(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return {"model": {"name": str(folder)}}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return run(tmp_path_factory.mktemp("one"), batch(8), base=PAIR_JOB)


def test_one_process_trains_as_the_bare_trainer_does(tmp_path):
    settings = {"max_steps": 4, "logging_steps": 1, "learning_rate": 3e-3, "per_device_train_batch_size": 12}
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    rows = []
    for pair in PAIRS:
        prompt, answer = tokenizer.encode(pair["q"]), [*tokenizer.encode(f" {pair['a']}"), tokenizer.eos_token_id]
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    arguments = transformers.TrainingArguments(tmp_path / "bare", use_cpu=True, save_strategy="no", **settings)
    bare = transformers.Trainer(tiny_model(), arguments, transformers.DataCollatorForSeq2Seq(tokenizer), rows)
    bare.train()
    expected = [entry["loss"] for entry in bare.state.log_history if "loss" in entry]
    assert losses(run(tmp_path / "run", {"trainer": settings}, base=PAIR_JOB)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("ranks", "layer"),
    [
        (1, batch(2, 4)),
        (2, batch(4)),
        (2, batch(4) | SHARDED),
        (2, batch(2, 2) | {"fsdp": {"strategy": "shard_grad_op"}}),
        (2, batch(4) | {"fsdp": {"strategy": "full_shard", "efficient_loading": True}}),
        (4, batch(2) | {"fsdp": {"strategy": "hybrid_shard", "shard_size": 2}}),
    ],
    ids=["accumulation", "ddp", "full_shard", "shard_grad_op", "efficient_loading", "hybrid_shard"],
)
def test_losses_are_equal_at_the_same_global_batch(tmp_path, one_process, ranks, layer):
    done = run(tmp_path, layer, ranks=ranks, base=PAIR_JOB)
    assert losses(done) == pytest.approx(losses(one_process), rel=1e-5)
    assert (done.results()["sharded"], done.results()["world_size"]) == ("fsdp" in layer, ranks)
    assert "Training runs with shortcuts" in (done / "logs/rank0.log").read_text()


@pytest.mark.parametrize("weights", ["gathered", "sharded"])
def test_mid_training_generations_equal_one_process_on_the_same_weights(tmp_path, lively_model, weights):
    from genexp.models.export import export_checkpoint

    schedule = {"trainer": {"eval_steps": 2, "save_steps": 2}, "fsdp": {"eval_weights": weights}}
    done = run(tmp_path / "run", SHARDED, EVALUATORS, lively_model, schedule, ranks=2)
    assert list(curve(done, "dates/exact_match")) == [0, 2, 4]
    assert sampled(done, "dates", 0) != sampled(done, "dates", 2) != sampled(done, "dates", 4)
    export_checkpoint(done / "checkpoints/checkpoint-2", tmp_path / "middle", merge=False)
    for step, folder in ((2, tmp_path / "middle"), (4, done / "model")):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert model.lm_head.weight is model.transformer.wte.weight
        assert model.config.use_cache
        expected = plain_generations(model, sampled(done, "dates", step, "prompt"), tokenizer, max_new_tokens=12)
        assert sampled(done, "dates", step) == expected

    for ranks, layer in ((1, {}), (3, SHARDED)):
        source = {"mode": "eval", "model": {"name": str(done / "checkpoints/checkpoint-2")}}
        alone = run(tmp_path / f"eval{ranks}", EVALUATORS, source, layer, ranks=ranks)
        assert sampled(alone, "dates", 0) == sampled(done, "dates", 2)
        assert curve(alone, "heldout/loss")[0] == pytest.approx(curve(done, "heldout/loss")[2], rel=1e-5)
        assert alone.results()["sharded"] == bool(layer)


@pytest.mark.parametrize("weights", ["gathered", "sharded"])
def test_evaluators_do_not_change_training(tmp_path, weights):
    sampling = {"eval": {"dates": {"generate": {"do_sample": True, "num_return_sequences": 2}}}}
    often = {"trainer": {"eval_steps": 1}, "fsdp": {"eval_weights": weights}}
    watched = run(tmp_path / "with", SHARDED, DROPOUT, EVALUATORS, sampling, often, ranks=2)
    assert len(curve(watched, "dates/pass@2")) == 5
    assert_same_weights(watched, run(tmp_path / "without", SHARDED, DROPOUT, ranks=2))


@pytest.mark.parametrize("option", ["activation_checkpointing", "gradient_checkpointing"])
def test_activation_checkpointing_changes_no_generation(tmp_path, lively_model, option):
    from genexp.runs.trainer_fields import trainer_fields

    if option not in trainer_fields():
        pytest.skip("this transformers has only the other name")

    def count_passes():
        from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

        def note(module, _):
            if isinstance(module, GPT2MLP) and module.training:
                with (tmp_path / "passes").open("a") as stream:
                    stream.write(".")

        torch.nn.modules.module.register_module_forward_pre_hook(note)

    layers, runs, passes = (SHARDED, EVALUATORS, lively_model), [], []
    for on in (False, True):
        runs.append(
            run(tmp_path / str(on), *layers, {"trainer": {option: on, "eval_steps": 2}}, ranks=2, before=count_passes)
        )
        passes.append(len((tmp_path / "passes").read_text()) - sum(passes))
    assert passes[1] == 2 * passes[0]
    assert [sampled(runs[0], "dates", step) for step in (2, 4)] == [sampled(runs[1], "dates", step) for step in (2, 4)]


@pytest.mark.parametrize("layer", [{}, SHARDED], ids=["ddp", "fsdp"])
def test_mixed_precision_keeps_float32_weights(tmp_path, one_process, layer):
    done = run(tmp_path, layer, batch(4), EVALUATORS, {"trainer": {"bf16": True}}, ranks=2, base=PAIR_JOB)
    assert losses(done) == pytest.approx(losses(one_process), rel=2e-2)
    assert losses(done) != pytest.approx(losses(one_process), rel=1e-6)
    assert {weight.dtype for weight in exported_weights(done).values()} == {torch.float32}


def test_an_overfitted_model_stops_by_itself(tmp_path):
    data = {"rows": [{"q": "a", "a": "yes"}, {"q": "b", "a": "no"}], "prompt": "q", "target": "a"}
    job = {"data": data, "eval": {"seen": {"type": "exact_match", "data": data}}}
    done = run(tmp_path, {"trainer": {"max_steps": 60, "learning_rate": 1e-2}}, base=TINY_JOB | job)
    assert sampled(done, "seen", 60) == [" yes", " no"]
    assert curve(done, "seen/truncated") == {0: 1, 60: 0}


def test_drop_last_does_not_touch_evaluation(tmp_path):
    done = run(tmp_path, EVALUATORS, {"trainer": {"dataloader_drop_last": True}}, ranks=2)
    assert sampled(done, "dates", 4, "index") == list(range(7))


def test_each_evaluator_keeps_its_own_schedule(tmp_path):
    own = {name: {"type": "perplexity", "data": HELD_OUT, "every": every} for name, every in (("b", 3), ("c", "end"))}
    done = run(tmp_path, EVALUATORS, {"eval": own, "trainer": {"max_steps": 7, "eval_steps": 2}})
    assert [list(curve(done, f"{name}/n")) for name in ("heldout", "b", "c")] == [[0, 2, 4, 6, 7], [0, 3, 6, 7], [7]]


def test_evaluating_and_saving_by_epoch(tmp_path):
    epochs = {"max_steps": -1, "num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "epoch"}
    done = run(tmp_path, EVALUATORS, batch(8), {"trainer": epochs}, ranks=2)
    assert list(curve(done, "dates/n")) == [0, 3, 6]
    assert sorted(path.name for path in (done / "checkpoints").iterdir()) == ["checkpoint-3", "checkpoint-6"]


@pytest.mark.parametrize("weights", ["gathered", "sharded"])
def test_lora_under_fsdp_equals_the_base_plus_its_adapter(tmp_path, lively_model, weights):
    lora = {"model": {"lora": {"r": 4, "merge": True}}, "fsdp": {"eval_weights": weights}}
    schedule = {"trainer": {"eval_steps": 2, "save_steps": 2, "learning_rate": 3e-2}}
    done = run(tmp_path / "run", SHARDED, EVALUATORS, lively_model, lora, schedule, ranks=2)
    prompts = sampled(done, "dates", 0, "prompt")

    def plain(folder, adapter=None):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
        return plain_generations(model, prompts, max_new_tokens=12)

    from genexp.models.export import export_checkpoint

    export_checkpoint(done / "checkpoints/checkpoint-2", tmp_path / "middle", merge=False)
    base = lively_model["model"]["name"]
    assert sampled(done, "dates", 0) == plain(base)
    assert sampled(done, "dates", 2) == plain(base, tmp_path / "middle") != plain(base)
    assert sampled(done, "dates", 4) == plain(base, done / "model") == plain(done / "merged")
    export_checkpoint(done / "model", tmp_path / "merged_later", merge=True)
    assert plain(tmp_path / "merged_later") == plain(done / "merged")
    assert all("lora_" in name for name in exported_weights(done))
    source = {"mode": "eval", "model": {"name": str(done / "model")}, "fsdp": {"eval_weights": weights}}
    assert sampled(run(tmp_path / "eval", SHARDED, EVALUATORS, source, ranks=2), "dates", 0) == sampled(
        done, "dates", 4
    )


def test_frozen_parts_stay_as_they_were(tmp_path):
    done = run(tmp_path, SHARDED, {"model": {"freeze": ["h.0", "wte"]}}, ranks=2)
    before = tiny_model().state_dict()
    unchanged = {name for name, weight in exported_weights(done).items() if torch.equal(weight, before[name])}
    assert unchanged == {name for name in before if ".h.0." in name or ".wte." in name}


def test_the_run_folder_keeps_its_contract(tmp_path):
    done = run(tmp_path, SHARDED, EVALUATORS, ranks=2)
    results = json.loads((done / "results.json").read_text())
    assert results.items() >= {"format_version": 1, "step": 4, "world_size": 2, "sharded": True, "best": None}.items()
    assert {"eval/dates/exact_match", "eval/dates/seconds", "eval/heldout/perplexity"} < results["metrics"].keys()
    assert results["fingerprints"].keys() == {"data", "eval.dates.data", "eval.heldout.data"}
    assert {"index", "prompt", "prediction", "references", "exact_match"} < done.samples("dates", 4)[0].keys()
    assert all((done / name).is_file() for name in ("config.yaml", "report.html", "logs/rank0.log", "logs/rank1.log"))
    assert "eval.dates ran with gathered weights, packed decoding" in (done / "logs/rank0.log").read_text()


def test_tensorboard_still_gets_the_metrics(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    done = run(tmp_path, EVALUATORS, {"trainer": {"report_to": ["tensorboard"]}})
    board = EventAccumulator(str(next(tmp_path.rglob("events.out.*")).parent)).Reload()
    scalars = {event.step: event.value for event in board.Scalars("eval/heldout/loss")}
    assert scalars == pytest.approx(curve(done, "heldout/loss"))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"model": {"freeze": ["wtee"]}}, "model.freeze: unknown module 'wtee'. Did you mean 'wte'"),
        ({"model": {"wrap": ["GPT2Blok"]}} | SHARDED, "model.wrap: unknown layer class 'GPT2Blok'"),
        ({"model": {"config": {"n_layers": 1}}}, "model.config.n_layers: unknown key"),
        (
            {"eval": {"c": {"type": "classification", "data": {"path": "generated:tickets", "label": "topic"}}}},
            "needs a classifier",
        ),
    ],
)
def test_a_setting_that_does_not_fit_the_model_fails_before_step_1(tmp_path, layer, message):
    with pytest.raises(GenexpError, match=message):
        run(tmp_path, layer, ranks=2)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_label_smoothing_is_the_same_under_fsdp(tmp_path):
    smoothing = {"trainer": {"label_smoothing_factor": 0.1}}
    one = run(tmp_path / "one", smoothing, batch(12), base=PAIR_JOB)
    two = run(tmp_path / "two", smoothing, batch(6), SHARDED, base=PAIR_JOB, ranks=2)
    tokenizer, model, logits, labels = tiny_tokenizer(), tiny_model(), [], []
    for pair in PAIRS:
        answer = [*tokenizer.encode(f" {pair['a']}"), tokenizer.eos_token_id]
        logits.append(model(torch.tensor([tokenizer.encode(pair["q"]) + answer[:-1]])).logits[0, -len(answer) :])
        labels += answer
    first = torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(labels), label_smoothing=0.1)
    assert losses(one)[0] == pytest.approx(first.item(), rel=1e-5)
    assert losses(two) == pytest.approx(losses(one), rel=1e-5)

"""genexp's evaluators in a user's own Trainer script."""

import pytest
import transformers

import genexp
from genexp.models.gathering import is_sharded
from genexp.models.tiny import tiny_model, tiny_tokenizer
from genexp.reporting.compare import compare_runs
from genexp.runs.folder import RunFolder
from tests.support.docs import code_blocks
from tests.support.jobs import EVALUATORS, OVERFITTING
from tests.support.ranks import on_ranks
from tests.support.weights import curve, losses, sampled

ROWS = [{"input_ids": ids, "labels": ids} for ids in [tiny_tokenizer().encode("ab" * 6)] * 16]


def padding_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def arguments(folder, **options):
    usual = {"max_steps": 4, "learning_rate": 5e-3, "per_device_train_batch_size": 2, "save_strategy": "no"}
    return transformers.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **usual | options)


def logged(trainer, key):
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}


def test_the_public_names():
    assert all(hasattr(genexp, name) for name in genexp.__all__)


@pytest.mark.parametrize("weights", ["gathered", "sharded"])
def test_the_mixin_shards_on_cpu_ranks_and_gives_one_process_scores(tmp_path, weights):
    def train(options):
        class Mine(genexp.EvaluatorsMixin, transformers.Trainer):
            pass

        args = arguments(tmp_path, eval_strategy="steps", eval_steps=2, **options)
        trainer = Mine(
            tiny_model(),
            args,
            train_dataset=ROWS,
            processing_class=padding_tokenizer(),
            evaluators=EVALUATORS["eval"],
            eval_weights=weights,
        )
        trainer.train()
        return logged(trainer, "eval_heldout/perplexity"), logged(trainer, "eval_dates/n"), is_sharded(trainer.model)

    (expected, _, _), (scores, counts, sharded) = on_ranks(1, train, {})[0], on_ranks(2, train, {"fsdp": True})[1]
    assert sharded, "accelerate has changed, and genexp/training/cpu_fsdp.py no longer makes it shard"
    assert counts == {2: 7, 4: 7}
    assert scores == pytest.approx(expected, rel=1e-4)


def test_evaluating_without_training_shards_too(tmp_path):
    def evaluate():
        trainer = genexp.Trainer(
            tiny_model(),
            arguments(tmp_path, fsdp=True),
            processing_class=padding_tokenizer(),
            evaluators=EVALUATORS["eval"],
        )
        return trainer.evaluate()["eval_heldout/loss"], is_sharded(trainer.model)

    expected = genexp.evaluate(tiny_model(), tiny_tokenizer(), EVALUATORS["eval"])["eval/heldout/loss"]
    assert on_ranks(2, evaluate) == [(pytest.approx(expected, rel=1e-5), True)] * 2


def test_trainers_own_selection_minimises_perplexity_beside_an_eval_dataset(tmp_path):
    def train():
        options = {
            "eval_strategy": "steps",
            "save_strategy": "steps",
            "eval_steps": 2,
            "save_steps": 2,
            "max_steps": 30,
        }
        trainer = genexp.Trainer(
            tiny_model(),
            arguments(tmp_path, load_best_model_at_end=True, metric_for_best_model="heldout/perplexity", **options),
            train_dataset=ROWS,
            eval_dataset=ROWS,
            processing_class=padding_tokenizer(),
            callbacks=[transformers.EarlyStoppingCallback(2)],
            evaluators=OVERFITTING["eval"],
            run_folder=tmp_path / "run",
        )
        trainer.train()
        return logged(trainer, "eval_heldout/perplexity"), logged(trainer, "eval_loss"), trainer.evaluate()

    ((scores, losses, final),) = on_ranks(1, train)
    assert scores.keys() == losses.keys()
    assert max(scores) == min(scores, key=scores.get) + 4 < 30
    assert final["eval_heldout/perplexity"] == min(scores.values())
    assert curve(RunFolder(tmp_path / "run"), "heldout/perplexity") == scores  # the last step keeps its own score


def test_the_documented_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "test.csv").write_text("question,answer\nWhy?,Because\n")

    def follow_the_page():
        names = {
            "model": tiny_model(),
            "tokenizer": padding_tokenizer(),
            "train_dataset": ROWS,
            "args": arguments(tmp_path),
        }
        for block in code_blocks("docs/python-api.md", "python"):
            exec(block, names)
        return logged(names["trainer"], "eval_qa/n"), names["metrics"]["eval/qa/n"]

    assert on_ranks(1, follow_the_page) == [({4: 1}, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_the_mixin_gives_trls_trainers_a_run_folder(tmp_path, kind):
    def train():
        import datasets
        import trl

        class Mine(genexp.EvaluatorsMixin, getattr(trl, f"{kind}Trainer")):
            pass

        answers = {"completion": " 2000-01-01"} if kind == "SFT" else {"chosen": " 2000-01-01", "rejected": " no"}
        options = {"max_steps": 4, "eval_steps": 2, "logging_steps": 1, "learning_rate": 5e-3, "save_strategy": "no"}
        args = getattr(trl, f"{kind}Config")(tmp_path, use_cpu=True, bf16=False, eval_strategy="steps", **options)
        trainer = Mine(
            model=tiny_model(),
            args=args,
            train_dataset=datasets.Dataset.from_list([{"prompt": "ISO:", **answers}] * 16),
            processing_class=padding_tokenizer(),
            evaluators=EVALUATORS["eval"],
            run_folder=tmp_path / "run",
            **({"ref_model": tiny_model()} if kind == "DPO" else {}),
        )
        trainer.train()
        return genexp.evaluate(trainer.model, padding_tokenizer(), EVALUATORS["eval"])["eval/heldout/loss"]

    (final,), done = on_ranks(1, train), RunFolder(tmp_path / "run")
    assert (len(losses(done)), done.sample_steps("dates"), done.manifest()["status"]) == (4, [2, 4], "finished")
    assert sampled(done, "dates", 4, "references")[0][0] in (done / "report.html").read_text()
    heldout, _ = compare_runs([tmp_path / "run@2", tmp_path / "run@4"], None)
    assert heldout["metrics"]["loss"]["b"] == pytest.approx(final, rel=1e-5) != heldout["metrics"]["loss"]["a"]


def test_a_model_gets_its_training_kernels_back(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    if not (before := getattr(model, "kernels_mode", None)):
        pytest.skip("this transformers loads no kernels by default")
    genexp.evaluate(model, tiny_tokenizer(), EVALUATORS["eval"])
    assert model.kernels_mode == before

"""The private parts of Trainer that genexp relies on. A failure here says what an upgrade has moved."""

import dataclasses

import transformers

from genexp.runs.trainer_fields import _MANAGED, trainer_fields
from tests.support.ranks import on_ranks
from tests.training.test_python_api import ROWS, arguments, tiny_model


def test_trainer_still_calls_the_private_methods_that_genexp_overrides(tmp_path):
    def calls():
        seen = {}

        class Watched(transformers.Trainer):
            def _get_grad_norm(self, model, grad_norm=None):
                seen["norm"] = super()._get_grad_norm(model, grad_norm=grad_norm)
                return 123.0

            def _load_from_checkpoint(self, resume_from_checkpoint, model=None):
                seen["checkpoint"] = resume_from_checkpoint

            def _load_optimizer_and_scheduler(self, checkpoint):
                seen["optimizer"] = checkpoint

            def _validate_args(self):
                seen["validated"] = self.eval_dataset is ROWS

            def _determine_best_metric(self, metrics, trial):
                seen["metrics"] = metrics
                return False

        args = arguments(tmp_path, max_steps=1, logging_steps=1, eval_strategy="steps")
        trainer = Watched(tiny_model(), args, train_dataset=ROWS, eval_dataset=ROWS)
        trainer.state.train_batch_size = args.train_batch_size
        trainer.state.logging_steps = trainer.state.eval_steps = 1
        trainer.state.save_to_json(str(tmp_path / "trainer_state.json"))
        trainer.train(str(tmp_path))
        trainer._save_rng_state(str(tmp_path))
        trainer._save_scaler(str(tmp_path))
        return seen, trainer.state.log_history[0]["grad_norm"]

    ((seen, logged),) = on_ranks(1, calls)
    assert (seen["checkpoint"], seen["norm"] > 0, logged, "eval_loss" in seen["metrics"]) == (
        str(tmp_path),
        True,
        123,
        True,
    )
    assert (seen["optimizer"], seen["validated"]) == (str(tmp_path), True)
    assert (tmp_path / "rng_state.pth").is_file()


def test_the_fields_read_from_source_are_those_of_training_arguments():
    assert set(trainer_fields()) == {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    assert _MANAGED.keys() <= trainer_fields().keys()

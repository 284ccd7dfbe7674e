"""The private parts of other libraries that genexp relies on. A failure here says what an upgrade has moved."""

import dataclasses
import inspect

import pytest
import transformers

from genexp.runs.trainer_fields import _MANAGED, trainer_fields
from genexp.training.mixin import EvaluatorsMixin
from genexp.training.trainer import RunTrainer

OVERRIDDEN = {
    "_determine_best_metric",
    "_evaluate",
    "_get_grad_norm",
    "_get_train_sampler",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_move_model_to_device",
    "_run_epoch",
    "_save_checkpoint",
}


def test_genexp_overrides_just_these_private_methods_of_trainer():
    own = {name for cls in (RunTrainer, EvaluatorsMixin) for name in vars(cls) if name[0] == "_" != name[1]}
    assert {name for name in own if hasattr(transformers.Trainer, name)} == OVERRIDDEN


@pytest.mark.parametrize("name", sorted(OVERRIDDEN - {"_run_epoch"}))
def test_trainer_still_calls_them_with_these_arguments(name):
    assert f"self.{name}" in inspect.getsource(transformers.Trainer)
    ours, theirs = (
        list(inspect.signature(getattr(cls, name)).parameters) for cls in (RunTrainer, transformers.Trainer)
    )
    assert ours == theirs


def test_the_fields_read_from_source_are_those_of_training_arguments():
    assert set(trainer_fields()) == {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
    assert _MANAGED.keys() <= trainer_fields().keys()

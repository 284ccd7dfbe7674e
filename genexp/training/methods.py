"""The data and the Trainer that each `trainer.method` takes. TRL is imported only for a run that uses it."""

from transformers import PreTrainedModel, TrainingArguments

from genexp.codecs.codec import Codec
from genexp.models.checkpoint import Checkpoint
from genexp.runs.config import RunConfig
from genexp.training.base_trainer import BaseRunTrainer
from genexp.training.dataset import TrainingData, prepare_dataset
from genexp.training.run_callback import RunContext
from genexp.training.trainer import RunTrainer
from genexp.training.user_parts import UserParts


def read_training_data(config: RunConfig, codec: Codec, args: TrainingArguments) -> TrainingData:
    """Return the tokenised rows that the method trains on. Every rank must call this."""
    if config.method == "dpo":
        from genexp.training.dpo import read_pairs

        return read_pairs(config, codec, args)
    if config.method == "grpo":
        from genexp.training.grpo import read_prompts

        return read_prompts(config, codec, args)
    return prepare_dataset(config.data, codec)


def build_trainer(
    config: RunConfig,
    model: PreTrainedModel,
    args: TrainingArguments,
    data: TrainingData,
    context: RunContext,
    resumed: Checkpoint | None,
    user: UserParts,
) -> BaseRunTrainer:
    if config.method == "dpo":
        from genexp.training.dpo import DpoRunTrainer

        return _with_users_class(DpoRunTrainer, user)(model, args, data, context, resumed, user, config)
    if config.method == "grpo":
        from genexp.training.grpo import GrpoRunTrainer

        return _with_users_class(GrpoRunTrainer, user)(model, args, data, context, resumed, user, config)
    return _with_users_class(RunTrainer, user)(model, args, data, context, resumed, user)


def _with_users_class(run_trainer: type[BaseRunTrainer], user: UserParts) -> type[BaseRunTrainer]:
    """Combine genexp's class with the user's, if there is one. genexp's methods call that class's through `super`."""
    if user.trainer is None or issubclass(run_trainer, user.trainer):
        return run_trainer
    return type(user.trainer.__name__, (run_trainer, user.trainer), {})

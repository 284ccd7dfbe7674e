"""`trainer.method=grpo`: TRL's GRPOTrainer, on prompts that genexp has tokenised, with evaluators as rewards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import trl
from torch.utils.data import Sampler
from transformers import PreTrainedModel, TrainerCallback

from genexp.codecs.codec import Codec
from genexp.core import heartbeat
from genexp.core.errors import SettingError
from genexp.core.wrappers import base_of, replaced
from genexp.models.gathering import is_sharded
from genexp.runs.config import RunConfig
from genexp.training.order import PromptOrder
from genexp.training.rollouts import ShardedRollouts
from genexp.training.trl_data import PromptData, prompt_data
from genexp.training.trl_trainer import TrlRunTrainer

# TRL's completions that wait to be trained on, and its count of batches, which says whose turn it is.
_ROLLOUT_ATTRIBUTES = ("_buffered_inputs", "_step")


def read_prompts(config: RunConfig, codec: Codec, args: Any) -> PromptData:
    data = prompt_data(config.data, codec, config.rewards, args.max_completion_length)
    needed = args.generation_batch_size // args.num_generations
    if len(data.rows) < needed:
        raise SettingError(
            "trainer.num_generations",
            f"a batch of {args.generation_batch_size} completions in groups of {args.num_generations} takes {needed} "
            f"prompts, and the data has {len(data.rows)}. Raise it, or lower the batch size.",
        )
    return data


class GrpoRunTrainer(TrlRunTrainer, ShardedRollouts, trl.GRPOTrainer):
    _resumed_attributes = (*_ROLLOUT_ATTRIBUTES, "entropy_coef", "_last_world_entropy")

    def _needs_reference(self, args: trl.GRPOConfig) -> bool:
        return bool(args.beta)

    @contextmanager
    def _constructor_arguments(self, model: PreTrainedModel, args: trl.GRPOConfig) -> Iterator[dict[str, Any]]:
        data = self._data
        # TRL ends a completion at the tokens that the generation config lists. This is a copy of the model's.
        generation_config = base_of(model).generation_config
        listed = generation_config.eos_token_id
        end_ids = {*(listed if isinstance(listed, list) else [listed]), *data.end_ids}
        generation_config.eos_token_id = sorted(end_ids - {None})
        args.reward_weights = data.reward_weights
        with replaced(args, beta=0.0):  # With a KL term, TRL would make a reference model.
            yield {"train_dataset": data.rows, "reward_funcs": data.reward_functions(generation_config)}
        self.beta = args.beta
        self._rollout_weights = self._config.fsdp.eval_weights
        if args.use_vllm and is_sharded(model):
            # TRL asks accelerate whether to gather the weights that it sends, and accelerate didn't shard them.
            self.vllm_generation._dist.fsdp_version = 2

    def _set_reference(self, reference: PreTrainedModel | None, **_: Any) -> None:
        args = self.args
        super()._set_reference(reference, temperature=args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)

    def _own_callbacks(self) -> list[TrainerCallback]:
        args = self.args
        self._order = PromptOrder(
            self._data.parts,
            prompts_per_batch=args.generation_batch_size // args.num_generations,
            seed=args.seed if args.shuffle_dataset else None,
            group_size=args.num_generations,
            uses=args.num_iterations * args.steps_per_generation,
        )
        return [self._order]

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Sampler[int]:
        return super()._get_train_sampler(*args, **kwargs) if self._user.orders_the_rows else self._order

    def _tokenize_prompts(self, prompts: list[list[int]]) -> tuple[list[list[int]], None, dict[str, Any]]:
        """The prompts are token ids already, exactly as an evaluator has them. They come with no images."""
        return prompts, None, {}

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        # Long completions may take longer than `launch.timeout`, so each token counts as progress.
        with self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: heartbeat.beat()):
            return super()._generate_single_turn(*args, **kwargs)

    def compute_loss(self, model: PreTrainedModel, inputs: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        tokens = inputs["prompt_mask"].sum() + inputs["completion_mask"].sum()
        self._context.recorder.count(rows=len(inputs["prompt_mask"]), tokens=int(tokens))
        return super().compute_loss(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.log_completions:  # TRL's table of completions would show the prompts as token ids.
            prompts: Any = self._logs["prompt"]
            for position in range(len(prompts)):
                if not isinstance(prompts[position], str):
                    prompts[position] = self._codec.tokenizer.decode(prompts[position])
        super().log(logs, start_time)

    def _restore_attributes(self, attributes: dict[str, Any], same_split: bool) -> None:
        if not same_split:  # The saved completions belong to other ranks and batches, so TRL generates new ones.
            attributes = {name: value for name, value in attributes.items() if name not in _ROLLOUT_ATTRIBUTES}
        super()._restore_attributes(attributes, same_split)

"""TRL's GRPO on a sharded model, in a script."""

from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

import genexp
from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.models.gathering import is_sharded
from genexp.models.tiny import tiny_model
from genexp.training.cpu_fsdp import RequireSharding
from tests.support.jobs import SHARDED, run
from tests.support.ranks import on_ranks
from tests.support.stages import GRPO, LETTERS, save_model_that_stops_early, trl_trainer

EVALUATORS = {"dev": {**LETTERS, "data": GRPO["data"], "generate": {"max_new_tokens": 4}}}
MIXIN = (genexp.EvaluatorsMixin,)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return save_model_that_stops_early(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.reference)])
def test_grpo_is_sharded_and_learns_as_under_ddp(tmp_path, model_folder, lora):
    def train(fsdp):
        more = {"evaluators": EVALUATORS, "peft_config": peft.LoraConfig(task_type="CAUSAL_LM") if lora else None}
        options = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 2, "beta": 0.1, "bf16": lora}
        trainer = trl_trainer("grpo", model_folder, tmp_path, MIXIN, more, **options, fsdp=fsdp)
        trainer.train()
        steps = [entry for entry in trainer.state.log_history if "loss" in entry]
        return steps, is_sharded(trainer.model) and (lora or is_sharded(trainer.ref_model))

    (expected, _), (steps, sharded) = on_ranks(2, train, None)[0], on_ranks(2, train, True)[0]
    assert sharded
    assert any(step["completions/min_length"] < step["completions/max_length"] for step in steps)
    # In bfloat16 the two round differently, so only the first step is sure to sample the same tokens.
    compared, tolerance = (1, 0.05) if lora else (3, 1e-3)
    for step, unsharded in zip(steps[:compared], expected, strict=False):
        for name in ("reward", "kl", "loss", "grad_norm"):
            assert step[name] == pytest.approx(unsharded[name], rel=tolerance, abs=1e-6), name


@pytest.mark.parametrize("weights", ["gathered", "sharded"])
def test_ranks_may_generate_different_numbers_of_turns(tmp_path, model_folder, weights):
    """TRL's loop over tool calls generates once more on a rank that has a call left."""

    def turns():
        import trl

        assert hasattr(trl.GRPOTrainer, "_tool_call_loop")
        greedy = {"generation_kwargs": {"do_sample": False}}
        more = {"evaluators": EVALUATORS, "eval_weights": weights}
        trainer = trl_trainer("grpo", model_folder, tmp_path, MIXIN, more, fsdp=True, **greedy)
        trainer.evaluate()  # This shards the model.
        trl.GRPOTrainer._tool_call_loop = lambda self: [
            self._generate_single_turn([[40 + turn]], None, {}, 1)[0][0] for turn in range(1 + 2 * ranks.rank())
        ]
        return trainer._tool_call_loop(), is_sharded(trainer.model)

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    expected = [model.generate(torch.tensor([[40 + turn]]), max_new_tokens=8)[0, 1:].tolist() for turn in range(3)]
    assert on_ranks(2, turns) == [(expected[:1], True), (expected, True)]


def test_a_script_that_asked_for_fsdp_stops_if_its_model_is_whole():
    arguments = SimpleNamespace(fsdp=True, fsdp_config={})
    with pytest.raises(GenexpError, match="did not shard the model"):
        RequireSharding().on_train_begin(arguments, None, None, model=tiny_model())


@pytest.mark.reference
def test_a_sharded_run_gives_vllm_whole_weights(tmp_path, model_folder):
    """vLLM has no CPU build. Its start is skipped, and the run ends where TRL would send it the weights."""

    def without_vllm():
        from trl.generation.vllm_generation import VLLMGeneration

        from genexp.training import arguments

        def compare_weights(generation):
            expected = {name: weight.data for name, weight in tiny_model().named_parameters()}
            torch.testing.assert_close(dict(generation._iter_named_params()), expected)
            raise GenexpError("the weights are whole")

        arguments.require_packages = lambda _: None
        VLLMGeneration._init_vllm = lambda _: None
        VLLMGeneration.sync_weights = compare_weights

    layer = {"model": {"name": model_folder}, "trainer": {"use_vllm": True}}
    with pytest.raises(GenexpError, match="the weights are whole"):
        run(tmp_path, SHARDED, layer, base=GRPO, ranks=2, before=without_vllm)

"""What DPO and GRPO refuse before any weights load, and the order of GRPO's prompts."""

import dataclasses
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genexp.app.preflight import preflight
from genexp.core.errors import GenexpError, SettingError
from genexp.runs import method_fields, resume
from genexp.runs.config import parse_config
from genexp.runs.trainer_fields import fields_of
from genexp.training.order import PromptOrder
from genexp.training.user_parts import load_user_parts
from tests.support.jobs import SHARDED, TINY_JOB, composed, forbid_loading, merged, run
from tests.support.stages import DPO, GRPO


def trainer(**fields):
    return {"trainer": fields}


@pytest.mark.parametrize(
    ("base", "layer", "message"),
    [
        (TINY_JOB, trainer(method="dop"), "trainer.method: .*Did you mean 'dpo'"),
        (TINY_JOB, trainer(beta=0.1), "trainer.beta: is a key of trainer.method=dpo or grpo, and this run's .* sft"),
        (TINY_JOB, trainer(reward={"type": "exact_match"}), "trainer.reward: is a key of trainer.method=grpo"),
        (DPO, trainer(num_generations=4), "trainer.num_generations: is a key of trainer.method=grpo"),
        (GRPO, trainer(max_length=64), "trainer.method=dpo.*set data.max_length"),
        (DPO, trainer(max_prompt_length=64), "TRL has removed it. data.max_length"),
        (GRPO, trainer(num_generation=4), "Did you mean 'num_generations'"),
        (GRPO, trainer(num_generations="four"), "trainer.num_generations: expected a whole number"),
        (GRPO, trainer(num_generations=0), "trainer.num_generations: must be above 0"),
        (GRPO, trainer(reward=None), "trainer.reward: trainer.method=grpo needs one"),
        (GRPO, trainer(loss_type="sigmoid"), "trainer.loss_type: .*dapo"),
        (DPO, trainer(loss_type=["sft", "sigmod"]), "trainer.loss_type: .*Did you mean 'sigmoid'"),
        (DPO, trainer(loss="losses.py:mine"), "trainer.loss: .*the objective is TRL's"),
        (DPO, trainer(padding_free=True), "trainer.padding_free"),
        (DPO, trainer(train_sampling_strategy="group_by_length"), "random or sequential"),
        (GRPO, trainer(chat_template_kwargs={"enable_thinking": False}), "Use data.template_args"),
        (GRPO, trainer(vllm_mode="server"), "no effect without trainer.use_vllm"),
        (GRPO, trainer(sync_ref_model=True), "no reference model while trainer.beta is 0"),
        (GRPO, SHARDED | trainer(use_transformers_continuous_batching=True), "not supported together with FSDP"),
        (DPO, {"model": {"lora": True}} | trainer(sync_ref_model=True), "together with model.lora"),
        (DPO, {"model": {"lora": {"target_modules": ["lm_head"]}}}, "can't train an adapter on lm_head"),
        (DPO, {"model": {"kind": "seq2seq"}}, "model.kind: trainer.method=dpo trains a decoder-only model"),
        (GRPO, {"mode": "plan"}, "mode: plan can't size trainer.method=grpo"),
    ],
)
def test_a_config_is_refused_by_name(base, layer, message):
    with pytest.raises(SettingError, match=message):
        parse_config(merged(base, layer))


@pytest.mark.parametrize("method", method_fields.TRL_METHODS)
def test_what_is_read_from_trls_source_is_what_trl_has(method):
    import trl

    fields = {field.name: field for field in dataclasses.fields(getattr(trl, f"{method.upper()}Config"))}
    assert fields_of(method).keys() == fields.keys()
    assert method_fields._REFUSED[method].keys() - {"loss"} <= fields.keys()
    for name in fields.keys() & set(method_fields._CHOICES):
        field = fields[name]
        default = field.default_factory()[0] if field.default is dataclasses.MISSING else field.default
        choices = method_fields.field_choices(method, name)
        assert default in choices
        assert all(choice in field.metadata["help"] for choice in choices), name
    job = {"dpo": DPO, "grpo": GRPO}[method]
    rate = composed(f"trainer.method={method}", "mode=preview", *(["trainer.reward.type=exact_match"] * (job is GRPO)))
    assert rate.trainer["learning_rate"] == fields["learning_rate"].default


def test_without_trl_a_run_can_be_read_but_not_trained(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(method_fields, "method_fields", method_fields.method_fields.__wrapped__)
    monkeypatch.setattr("genexp.runs.trainer_fields.method_fields", method_fields.method_fields)
    config = parse_config(merged(DPO, trainer(beta=0.2, loss_type="ipo")))
    with pytest.raises(SettingError, match=r"dpo needs TRL. Install genexp with its `trl` extra"):
        preflight(config)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"_target_": "trl.DPOTrainer", "beta": 0.1}, "DPOTrainer trains by DPO. Set trainer.method=dpo"),
        ({"_target_": "trl.GRPOTrainer", "method": "dpo"}, "Set trainer.method=grpo"),
        ({"_target_": "trl.KTOTrainer"}, "a config can't run TRL's KTOTrainer"),
        ({"_target_": "transformers.Trainer", "method": "dpo"}, "must be a subclass of trl.DPOTrainer"),
        ({"_target_": "trl.DPOTrainer", "method": "dpo", "ref_model": "gpt2"}, "trainer.ref_model: unknown key"),
    ],
)
def test_a_trainer_class_must_fit_the_method(section, message):
    with pytest.raises(SettingError, match=message):
        load_user_parts(section, 1e-5)


def test_a_users_trainer_keeps_its_own_method_and_reward(tmp_path):
    code = "import transformers\nclass Mine(transformers.Trainer):\n    def __init__(self, method, reward, **more): ..."
    (tmp_path / "mine.py").write_text(code)
    config = parse_config(merged(TINY_JOB, trainer(_target_=f"{tmp_path}/mine.py:Mine", method="dpo", reward=3)))
    assert (config.method, load_user_parts(config.trainer, 1e-5).arguments) == ("sft", {"method": "dpo", "reward": 3})


def test_a_resume_may_move_the_vllm_server_but_not_change_the_objective():
    then = merged(GRPO, trainer(use_vllm=True, vllm_server_port=8000))
    now = merged(then, trainer(vllm_server_port=8001, beta=0.1))
    assert list(resume.changes(parse_config(then), parse_config(now))) == ["trainer.beta"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_generations": 3}, r"generation_batch_size \(4\) must be divisible by num_gen.* is per_device_train"),
        ({"per_device_train_batch_size": 32}, "takes 8 prompts, and the data has 7"),
    ],
)
def test_batches_that_cant_be_formed_are_refused_before_the_weights_load(tmp_path, fields, message):
    with pytest.raises(GenexpError, match=message):
        run(tmp_path, trainer(**fields), base=GRPO, before=forbid_loading)


@given(st.integers(4, 30), st.integers(1, 4), st.integers(2, 4), st.integers(1, 3), st.none() | st.integers(0, 99))
def test_any_epoch_of_prompts_is_in_trls_order(rows, batch, group, uses, seed):
    from trl.trainer.utils import RepeatSampler

    theirs = RepeatSampler(range(rows), group, batch, uses, shuffle=seed is not None, seed=seed)
    for epoch in range(3):
        ours = PromptOrder([(rows, 1)], batch, seed, group, uses)  # A resumed run has seen no earlier epoch.
        ours.epoch = epoch
        assert (list(ours), len(ours)) == (list(theirs), len(theirs))


def test_a_mix_of_prompts_keeps_its_weights_and_its_groups():
    order = list(PromptOrder([(36, 1), (4, 3)], prompts_per_batch=4, seed=0, group_size=2, uses=1))
    assert order[::2] == order[1::2]
    assert Counter(row >= 36 for row in order) == {True: 60, False: 20}

"""Tiny DPO and GRPO jobs, and the plain TRL scripts that they must equal."""

from genexp.models.tiny import tiny_model, tiny_tokenizer
from tests.support.jobs import TINY_JOB

PAIRS = [{"prompt": f"Say {number}:", "chosen": f" a{'a' * (number % 3)}", "rejected": " no"} for number in range(11)]
PROMPTS = [{"prompt": f"Say {'it ' * (number % 3)}{number}:"} for number in range(7)]
COMMON = {"max_steps": 6, "logging_steps": 1, "learning_rate": 3e-3, "per_device_train_batch_size": 4}
ROLLOUTS = {"num_generations": 4, "max_completion_length": 8}
LETTERS = {"type": "function", "function": f"{__file__}:share_of_letters"}

DPO = TINY_JOB | {
    "data": {"rows": PAIRS, "prompt": "prompt", "chosen": "chosen", "rejected": "rejected", "separator": ""},
    "trainer": {"method": "dpo", **COMMON},
}
GRPO = TINY_JOB | {
    "data": {"rows": PROMPTS, "prompt": "prompt"},
    "trainer": {"method": "grpo", "reward": LETTERS | {"name": "letters"}, **COMMON, **ROLLOUTS},
}


def share_of_letters(prediction, *_):
    return sum(character.isascii() and character.isalpha() for character in prediction) / 8


def save_model_that_stops_early(folder):
    """One token in nine ends its answer, so that rows and ranks finish at different lengths. No such token shows."""
    model, tokenizer = tiny_model(), tiny_tokenizer()
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *range(228, 256)]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def trl_trainer(method, model, folder, mixins=(), trainer_options=None, **options):
    """Return the trainer of a plain TRL script."""
    import datasets
    import trl

    def letters(completions, **_):
        return [share_of_letters(completion) for completion in completions]

    options = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True} | COMMON | options
    if method == "dpo":
        base, arguments = trl.DPOTrainer, {"args": trl.DPOConfig(folder, **options)}
    else:
        base, arguments = (
            trl.GRPOTrainer,
            {"args": trl.GRPOConfig(folder, **ROLLOUTS | options), "reward_funcs": letters},
        )
    rows = datasets.Dataset.from_list(PAIRS if method == "dpo" else PROMPTS)
    return type("Script", (*mixins, base), {})(model, train_dataset=rows, **arguments, **trainer_options or {})


def logged_by_trl(*args, **options):
    """Train by a plain TRL script, and return each step's figures."""
    trainer = trl_trainer(*args, **options)
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]

"""Checking `trainer.method` and TRL's fields. They are read from TRL's source, because importing it takes seconds."""

import ast
import functools
import importlib.util
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from genexp.core.errors import SettingError, unknown
from genexp.core.settings import convert
from genexp.core.user_code import load_named

Method = Literal["sft", "dpo", "grpo"]
TRL_METHODS: tuple[Method, ...] = ("dpo", "grpo")

# Fields that would have no effect in a run, or a wrong one, and what to do instead.
_REFUSED_FOR_BOTH = {
    "loss": "the objective is TRL's. Choose among its losses with trainer.loss_type",
    "label_smoothing_factor": "TRL's losses don't read it",
    "model_init_kwargs": "genexp loads the model. Use the `model` section",
    "trust_remote_code": "genexp loads the model. Use model.trust_remote_code",
    "remove_unused_columns": "genexp chooses the columns. Name them in the `data` section",
}
_REFUSED = {
    "dpo": {
        **_REFUSED_FOR_BOTH,
        "dataset_num_proc": "genexp tokenises the data, on all cores",
        "padding_free": "TRL has switched it off",
        "pad_token": "TRL has deprecated it. Use model.processor.pad_token",
    },
    "grpo": {
        **_REFUSED_FOR_BOTH,
        "chat_template_kwargs": "genexp renders the prompts. Use data.template_args",
        "reward_weights": "give each item of trainer.reward a `weight`",
        "num_generations_eval": "evaluators generate for themselves. Use eval.<name>.generate",
        "max_tool_calling_iterations": "a run executes no tools. Use a script with EvaluatorsMixin",
        "ds3_gather_for_generation": "it is for DeepSpeed. Use fsdp.eval_weights",
        "log_completions_hub_repo": "use `hf upload` on the run's `completions` folder",
        "log_unique_prompts": "it is for a table that TRL would send to wandb, and genexp logs to wandb itself",
        "log_multimodal": "a run's prompts have no images",
        "train_sampling_strategy": "TRL orders the prompts itself. Use trainer.shuffle_dataset",
        "data_seed": "TRL orders the prompts by `seed`",
        "dataloader_drop_last": "TRL always drops an epoch's last prompts if they fill no generation batch",
    },
}
# A field whose name starts like this is read only if the other one is true.
_SWITCHED_ON_BY = {
    "vllm_": "use_vllm",
    "ref_model_": "sync_ref_model",
    "precompute_ref_batch_size": "precompute_ref_log_probs",
    "num_completions_to_print": "log_completions",
    "transformers_continuous_batching_config": "use_transformers_continuous_batching",
}
# TRL would find a wrong value of these only in the first step.
_CHOICES = (
    "loss_type",
    "f_divergence_type",
    "truncation_mode",
    "scale_rewards",
    "importance_sampling_level",
    "multi_objective_aggregation",
    "vllm_importance_sampling_mode",
)


def names_a_method(section: Mapping[str, Any]) -> bool:
    """Whether the section has genexp's key `method`. An argument of the user's own Trainer with that name wins."""
    if "method" not in section:
        return False
    if not section.get("_target_"):
        return True
    trainer_class = load_named(section["_target_"], "trainer._target_", "Trainer class", inspect.isclass)
    return not any("method" in inspect.signature(cls.__init__).parameters for cls in trainer_class.__mro__[:-1])


def method_of(section: Mapping[str, Any]) -> Method:
    """Return the method that a config's `trainer` section asks for."""
    name = section["method"] if names_a_method(section) else None
    method: Method = "sft" if name is None else convert(name, Method, "trainer.method")
    return method


def trl_is_installed() -> bool:
    return importlib.util.find_spec("trl") is not None


def require_packages(section: Mapping[str, Any]) -> None:
    """Raise if training needs a missing package. Reading a finished run's config needs none of them."""
    method = method_of(section)
    if method != "sft" and not trl_is_installed():
        raise SettingError("trainer.method", f"{method} needs TRL. Install genexp with its `trl` extra.")
    if method == "grpo" and section.get("use_vllm") and importlib.util.find_spec("vllm") is None:
        raise SettingError("trainer.use_vllm", "needs vLLM. Install it with `pip install 'trl[vllm]'`.")


@functools.cache
def method_fields(method: Method) -> dict[str, str]:
    """Return each field that the method's config declares, with its annotation. Without TRL there are none."""
    if method == "sft" or not trl_is_installed():
        return {}
    return declared_fields(_trl_source(f"{method}_config.py"), f"{method.upper()}Config")


def declared_fields(module: ast.Module, class_name: str) -> dict[str, str]:
    """Return the annotation of each field that a dataclass declares in its own body."""
    (cls,) = (node for node in module.body if isinstance(node, ast.ClassDef) and node.name == class_name)
    fields = (node for node in cls.body if isinstance(node, ast.AnnAssign))
    return {ast.unparse(node.target): ast.unparse(node.annotation) for node in fields}


def methods_with(name: str) -> list[Method]:
    """Return the methods of TRL that have this key."""
    if name == "reward":
        return ["grpo"]
    return [method for method in TRL_METHODS if name in method_fields(method)]


def check_method_fields(method: Method, section: Mapping[str, Any]) -> None:
    """Refuse what has the right name and type, and still can't work with this method of TRL."""
    for name, value in section.items():
        if value is None:
            continue
        key = f"trainer.{name}"
        if value and name in _REFUSED[method]:
            raise SettingError(key, f"is not for trainer.method={method}: {_REFUSED[method][name]}.")
        for prefix, switch in _SWITCHED_ON_BY.items():
            if name.startswith(prefix) and not section.get(switch):
                raise SettingError(key, f"has no effect without trainer.{switch}=true")
        if name in _CHOICES and name in method_fields(method):
            _check_choice(method, name, value)
    if method == "dpo":
        _check_dpo(section)
    else:
        _check_grpo(section)


def _check_dpo(section: Mapping[str, Any]) -> None:
    if section.get("train_sampling_strategy") not in (None, "random", "sequential"):
        raise SettingError("trainer.train_sampling_strategy", "with trainer.method=dpo it is random or sequential")
    if section.get("truncation_mode") and not section.get("max_length"):
        raise SettingError("trainer.truncation_mode", "has no effect without trainer.max_length")
    if section.get("sync_ref_model") and section.get("precompute_ref_log_probs"):
        raise SettingError("trainer.sync_ref_model", "would outdate what trainer.precompute_ref_log_probs computes")


def _check_grpo(section: Mapping[str, Any]) -> None:
    if not section.get("reward"):
        raise SettingError("trainer.reward", "trainer.method=grpo needs one, such as {type: exact_match}")
    if section.get("sync_ref_model") and not section.get("beta"):
        raise SettingError("trainer.sync_ref_model", "there is no reference model while trainer.beta is 0")
    for name in ("num_generations", "max_completion_length", "num_iterations", "steps_per_generation", "temperature"):
        if section.get(name) is not None and section[name] <= 0:
            raise SettingError(f"trainer.{name}", f"must be above 0, not {section[name]}")


def _check_choice(method: Method, name: str, value: Any) -> None:
    if name == "scale_rewards" and isinstance(value, bool):
        return
    takes_a_list = method_fields(method)[name].startswith("list")
    choices = field_choices(method, name)
    for choice in value if takes_a_list and isinstance(value, list) else [value]:
        if choices and choice not in choices:
            raise SettingError(f"trainer.{name}", unknown("value", str(choice), choices))


def field_choices(method: Method, name: str) -> list[str]:
    """Return the texts that TRL's trainer compares this field with. Its config doesn't declare them."""
    choices = set()
    for node in ast.walk(_trl_source(f"{method}_trainer.py")):
        if isinstance(node, ast.Compare) and ast.unparse(node.left).rpartition(".")[2] == name:
            for part in ast.walk(node.comparators[0]):
                if isinstance(part, ast.Constant) and isinstance(part.value, str):
                    choices.add(part.value)
    return sorted(choices)


@functools.cache
def _trl_source(file_name: str) -> ast.Module:
    spec: Any = importlib.util.find_spec("trl")
    return ast.parse((Path(spec.origin).parent / "trainer" / file_name).read_text(encoding="utf-8"))

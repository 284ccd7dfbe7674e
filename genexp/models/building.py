"""Building the model: its weights, adapter, frozen parts and sharding."""

from __future__ import annotations

import copy
import fnmatch
import logging
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

import torch
import transformers
from accelerate import init_empty_weights

from genexp.core import ranks
from genexp.core.errors import SettingError, describe, unknown
from genexp.models import tiny
from genexp.models.blueprint import Blueprint
from genexp.models.options import FsdpSettings
from genexp.models.saved_weights import load_weights
from genexp.models.sharding import is_in_vision_tower, shard_model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

log = logging.getLogger(__name__)

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "vision": "AutoModelForImageTextToText",
    "classifier": "AutoModelForSequenceClassification",
}
_PEFT_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}


def load_model(
    blueprint: Blueprint,
    device: torch.device,
    fsdp: FsdpSettings,
    mixed_dtype: torch.dtype | None = None,
    *,
    training: bool = False,
) -> PreTrainedModel:
    # With efficient loading only rank 0 reads the weights. The others receive them while sharding.
    empty = fsdp.efficient_loading and ranks.rank() > 0
    model = _with_adapter(load_base(blueprint, empty), blueprint, empty)
    _freeze(model, blueprint.settings.freeze)
    if training and not any(parameter.requires_grad for parameter in model.parameters()):
        raise SettingError("model.freeze", "leaves nothing to train")
    if training and mixed_dtype:
        for parameter in model.parameters():
            if parameter.requires_grad:  # the optimizer needs full precision
                parameter.data = parameter.data.float()
    ranks.barrier()  # one rank's download may outlast the timeout of the groups that sharding makes
    if fsdp.enabled:
        shard_model(model, blueprint, fsdp, device, mixed_dtype)
    else:
        model.to(device)
    if blueprint.checkpoint:
        load_weights(model, blueprint.checkpoint)
    transformers.set_seed(ranks.from_first(int(torch.randint(2**31, ()))))  # only rank 0 may have drawn weights
    return model.eval()


def load_base(blueprint: Blueprint, empty: bool = False) -> PreTrainedModel:
    """The transformers model, without any adapter."""
    settings, config = blueprint.settings, copy.deepcopy(blueprint.config)
    auto = getattr(transformers, _AUTO_CLASSES[blueprint.kind])
    options = {
        "dtype": getattr(torch, settings.dtype),
        "trust_remote_code": settings.trust_remote_code,
        **({"attn_implementation": settings.attention} if settings.attention else {}),
    }
    whole_in_checkpoint = blueprint.checkpoint and not blueprint.adapter
    try:
        if empty or whole_in_checkpoint or settings.name == tiny.NAME:
            with init_empty_weights(include_buffers=False) if empty else nullcontext():
                model = tiny.tiny_model(config, lambda config: auto.from_config(config, **options))
            model.tie_weights()
            if model.can_generate() and (blueprint.checkpoint or settings.name != tiny.NAME):
                with suppress(OSError):  # many models have no generation config of their own
                    model.generation_config = transformers.GenerationConfig.from_pretrained(
                        blueprint.checkpoint or settings.name, revision=settings.revision
                    )
        else:
            model, report = auto.from_pretrained(
                settings.name,
                config=config,
                revision=settings.revision,
                ignore_mismatched_sizes=blueprint.new_head,
                output_loading_info=True,
                **options,
            )
            if (missing := sorted(report["missing_keys"])) and not blueprint.adapter:
                log.warning(
                    "%d weights are not in %s and start at random, such as %s.", len(missing), settings.name, missing[0]
                )
    except (OSError, ValueError, ImportError) as error:
        problem = describe(error).splitlines()[0]
        raise SettingError("model.name", f"can't load {settings.name} as a {blueprint.kind} model. {problem}") from None
    if config.model_type == "vision-encoder-decoder" and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = config.decoder_start_token_id
    return model


def _with_adapter(model: PreTrainedModel, blueprint: Blueprint, empty: bool) -> PreTrainedModel:
    lora = blueprint.settings.adapter
    if blueprint.adapter is None and lora is None:
        return model
    import peft

    if blueprint.adapter and not (empty or blueprint.checkpoint):
        return peft.PeftModel.from_pretrained(model, str(blueprint.adapter), is_trainable=True, torch_device="cpu")
    if blueprint.adapter:
        config = peft.PeftConfig.from_pretrained(str(blueprint.adapter))
        config.inference_mode = False
    elif lora:
        tower = [name for name, _ in model.named_modules() if is_in_vision_tower(name)]
        config = peft.LoraConfig(
            r=lora.r,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=lora.target_modules if isinstance(lora.target_modules, str) else list(lora.target_modules),
            # Adapting the image encoder costs a backward pass through it, so it has to be asked for by name.
            exclude_modules=tower if tower and lora.target_modules == "all-linear" else None,
            modules_to_save=list(lora.modules_to_save) or None,
            task_type=_PEFT_TASKS.get(blueprint.kind),
        )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise SettingError("model.lora", str(error)) from None


def _freeze(model: PreTrainedModel, patterns: tuple[str, ...]) -> None:
    """A pattern names a module or parameter by any whole run of its path, such as `h.0` or `vision_model`."""
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [parameter for name, parameter in named if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            parts = {part for name, _ in named for part in name.split(".") if not part.isdigit()}
            raise SettingError("model.freeze", unknown("module", pattern, parts))
        for parameter in matches:
            parameter.requires_grad_(False)

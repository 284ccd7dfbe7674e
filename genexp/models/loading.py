"""Building the model: its weights, adapter, frozen parts and sharding."""

import copy
import fnmatch
import logging
from contextlib import nullcontext, suppress
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights

from genexp import ranks
from genexp.errors import SettingError, describe, unknown
from genexp.models import generated
from genexp.models.sharding import is_in_vision_tower, shard_model
from genexp.models.source import ModelSource
from genexp.models.weights import load_weights
from genexp.runs.config import FsdpSettings

log = logging.getLogger(__name__)

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "vision": "AutoModelForImageTextToText",
    "classifier": "AutoModelForSequenceClassification",
}
_PEFT_TASKS = {"causal": "CAUSAL_LM", "seq2seq": "SEQ_2_SEQ_LM", "classifier": "SEQ_CLS"}


def load_model(
    source: ModelSource,
    device: torch.device,
    fsdp: FsdpSettings,
    mixed_dtype: torch.dtype | None = None,
    *,
    training: bool = False,
) -> Any:
    # With efficient loading only rank 0 reads the weights. The others receive them while sharding.
    empty = fsdp.efficient_loading and ranks.rank() > 0
    model = _with_adapter(load_base(source, empty), source, empty)
    _freeze(model, source.settings.freeze)
    if training and not any(parameter.requires_grad for parameter in model.parameters()):
        raise SettingError("model.freeze", "leaves nothing to train")
    if training and mixed_dtype:
        for parameter in model.parameters():
            if parameter.requires_grad:  # the optimizer needs full precision
                parameter.data = parameter.data.float()
    ranks.barrier()  # one rank's download may outlast the timeout of the groups that sharding makes
    if fsdp.enabled:
        shard_model(model, source, fsdp, device, mixed_dtype)
    else:
        model.to(device)
    if source.checkpoint:
        load_weights(model, source.checkpoint)
    transformers.set_seed(ranks.from_first(int(torch.randint(2**31, ()))))  # only rank 0 may have drawn weights
    return model.eval()


def load_base(source: ModelSource, empty: bool = False) -> Any:
    """The transformers model, without any adapter."""
    settings, config = source.settings, copy.deepcopy(source.config)
    auto = getattr(transformers, _AUTO_CLASSES[source.kind])
    options = {
        "dtype": getattr(torch, settings.dtype),
        "trust_remote_code": settings.trust_remote_code,
        **({"attn_implementation": settings.attention} if settings.attention else {}),
    }
    whole_in_checkpoint = source.checkpoint and not source.adapter
    try:
        if empty or whole_in_checkpoint or settings.name == generated.NAME:
            with init_empty_weights(include_buffers=False) if empty else nullcontext():
                model = generated.tiny_model(config, lambda config: auto.from_config(config, **options))
            model.tie_weights()
            if model.can_generate() and (source.checkpoint or settings.name != generated.NAME):
                with suppress(OSError):  # many models have no generation config of their own
                    model.generation_config = transformers.GenerationConfig.from_pretrained(
                        source.checkpoint or settings.name, revision=settings.revision
                    )
        else:
            model, report = auto.from_pretrained(
                settings.name,
                config=config,
                revision=settings.revision,
                ignore_mismatched_sizes=source.new_head,
                output_loading_info=True,
                **options,
            )
            if (missing := sorted(report["missing_keys"])) and not source.adapter:
                log.warning(
                    "%d weights are not in %s and start at random, such as %s.", len(missing), settings.name, missing[0]
                )
    except (OSError, ValueError, ImportError) as error:
        problem = describe(error).splitlines()[0]
        raise SettingError("model.name", f"can't load {settings.name} as a {source.kind} model. {problem}") from None
    if config.model_type == "vision-encoder-decoder" and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = config.decoder_start_token_id
    return model


def _with_adapter(model: Any, source: ModelSource, empty: bool) -> Any:
    lora = source.settings.adapter
    if source.adapter is None and lora is None:
        return model
    import peft

    if source.adapter and not (empty or source.checkpoint):
        return peft.PeftModel.from_pretrained(model, str(source.adapter), is_trainable=True, torch_device="cpu")
    if source.adapter:
        config = peft.PeftConfig.from_pretrained(str(source.adapter))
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
            task_type=_PEFT_TASKS.get(source.kind),
        )
    try:
        return peft.get_peft_model(model, config)
    except ValueError as error:
        raise SettingError("model.lora", str(error)) from None


def _freeze(model: Any, patterns: tuple[str, ...]) -> None:
    """A pattern names a module or parameter by any whole run of its path, such as `h.0` or `vision_model`."""
    named = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [parameter for name, parameter in named if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            parts = {part for name, _ in named for part in name.split(".") if not part.isdigit()}
            raise SettingError("model.freeze", unknown("module", pattern, parts))
        for parameter in matches:
            parameter.requires_grad_(False)

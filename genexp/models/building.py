"""Building the model: its weights, adapter, frozen parts and sharding."""

from __future__ import annotations

import copy
import fnmatch
import json
import logging
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate import init_empty_weights

from genexp.core import ranks
from genexp.core.errors import SettingError, describe, unknown
from genexp.models import tiny
from genexp.models.adapters import Unlearned, with_adapter
from genexp.models.blueprint import Blueprint, missing_package
from genexp.models.deferred import Deferred, saved_dtype
from genexp.models.fsdp import shard_model
from genexp.models.options import FsdpSettings
from genexp.models.own_model import OwnModel
from genexp.models.saved_weights import load_weights
from genexp.models.vocabulary import grow_embeddings, untrained_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

log = logging.getLogger(__name__)

_AUTO_CLASSES = {
    "causal": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "vision": "AutoModelForImageTextToText",
    "classifier": "AutoModelForSequenceClassification",
}
# These load as ordinary weights when asked to. gpt-oss and DeepSeek-V3 are published so.
_UNPACKED = ("mxfp4", "fp8")


def load_model(
    blueprint: Blueprint,
    device: torch.device,
    fsdp: FsdpSettings,
    mixed_dtype: torch.dtype | None = None,
    *,
    training: bool = False,
) -> PreTrainedModel:
    if (method := _quantised_with(blueprint.config)) not in (None, *_UNPACKED) and (training or fsdp.enabled):
        raise SettingError(
            "model.name",
            f"{blueprint.settings.name} is quantised with {method}, which genexp can't train or shard. "
            "Use the unquantised model.",
        )
    # With efficient loading only rank 0 reads the weights. The others receive them while sharding.
    empty = fsdp.efficient_loading and ranks.rank() > 0
    deferred = Deferred()
    base = _load_deferred(blueprint, deferred) if fsdp.enabled and not empty else None
    base = base or load_base(blueprint, empty)
    untrained = _untrained_tokens(base, blueprint) if training else []
    missing = ranks.from_first(base.missing_weights) if training else []
    model = with_adapter(base, blueprint, empty, Unlearned(untrained, missing))
    _freeze(model, blueprint.settings.freeze)
    if training and not any(parameter.requires_grad for parameter in model.parameters()):
        raise SettingError("model.freeze", "leaves nothing to train")
    if untrained and not any(weight.requires_grad for weight in model.get_output_embeddings().parameters()):
        log.warning(
            "The model has never learned to write %s, and can't learn it with its output head frozen. "
            "Add the head to model.lora.modules_to_save, or take it out of model.freeze.",
            ", ".join(blueprint.codec.tokenizer.convert_ids_to_tokens(untrained)),
        )
    if training and mixed_dtype:
        for parameter in model.parameters():
            if parameter.requires_grad:  # the optimizer needs full precision
                deferred.cast(parameter, torch.float32)
    ranks.barrier()  # one rank's download may outlast the timeout of the groups that sharding makes
    if fsdp.enabled:
        shard_model(model, blueprint, fsdp, device, mixed_dtype, deferred.fill)
    else:
        model.to(device)
    if blueprint.checkpoint:
        load_weights(model, blueprint.checkpoint)
    transformers.set_seed(ranks.from_first(int(torch.randint(2**31, ()))))  # only rank 0 may have drawn weights
    return model.eval()


def _untrained_tokens(base: PreTrainedModel, blueprint: Blueprint) -> list[int]:
    """Every rank calls this, and rank 0 looks: the others may have no weights yet."""
    has_weights = ranks.rank() == 0 and (blueprint.adapter or not blueprint.checkpoint)
    return ranks.from_first(untrained_tokens(base, blueprint.taught_tokens) if has_weights else [])


def published_generation_config(blueprint: Blueprint) -> transformers.GenerationConfig:
    """The one that `from_pretrained` gives the base model."""
    settings = blueprint.settings
    if settings.name != tiny.NAME:
        with suppress(OSError):  # many models have no generation config of their own
            return transformers.GenerationConfig.from_pretrained(settings.name, revision=settings.revision)
    return transformers.GenerationConfig.from_model_config(blueprint.config)


def load_base(blueprint: Blueprint, empty: bool = False) -> PreTrainedModel:
    """The transformers model, without any adapter."""
    model = _load(blueprint, empty, getattr(torch, blueprint.settings.dtype))[0]
    if blueprint.embedding_rows:
        grow_embeddings(model, blueprint.embedding_rows)
    return model


def _load_deferred(blueprint: Blueprint, deferred: Deferred) -> PreTrainedModel | None:
    """None where that might not give the very weights that `load_base` does."""
    settings, source = blueprint.settings, None
    adapter = json.loads((blueprint.adapter / "adapter_config.json").read_bytes()) if blueprint.adapter else {}
    reads_the_base = adapter.get("use_dora") or isinstance(adapter.get("init_lora_weights"), str)
    is_new = blueprint.new_head or settings.name == tiny.NAME
    if is_new or reads_the_base or settings.trust_remote_code or settings._target_ or _quantised_with(blueprint.config):
        return None
    wanted = getattr(torch, settings.dtype)
    if blueprint.adapter or not blueprint.checkpoint:
        if (dtype := saved_dtype(settings)) is None:
            return None
        source, is_whole = _load(blueprint, False, dtype)
        # In half precision, `from_pretrained` keeps some weights in float32, and an empty model doesn't.
        if not is_whole or (wanted != torch.float32 and any(each.dtype != dtype for each in source.parameters())):
            return None
    model = _load(blueprint, True, wanted)[0]
    whole = adapter.get("modules_to_save") or (settings.adapter.modules_to_save if settings.adapter else ())
    deferred.adopt(model, source, whole)
    model.name_or_path = model.config.name_or_path = settings.name
    if blueprint.embedding_rows:
        grow_embeddings(model, blueprint.embedding_rows)
    return model


def _load(blueprint: Blueprint, empty: bool, dtype: torch.dtype) -> tuple[PreTrainedModel, bool]:
    """Also whether no weight had to start at random."""
    settings, config, missing = blueprint.settings, copy.deepcopy(blueprint.config), []
    auto = OwnModel(settings) if settings._target_ else getattr(transformers, _AUTO_CLASSES[blueprint.kind])
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code}
    options |= {"attn_implementation": settings.attention} if settings.attention else {}
    if _quantised_with(config) in _UNPACKED:
        config.quantization_config = dict(config.quantization_config, dequantize=True)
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
                use_kernels=False,  # a model built from its config gets none, and every route must compute alike
                **options,
            )
            if (missing := sorted(report["missing_keys"])) and not blueprint.adapter:
                log.warning(
                    "%d weights are not in %s and start at random, such as %s.", len(missing), settings.name, missing[0]
                )
    except ImportError as error:
        raise missing_package(settings.name, error) from None
    except (OSError, ValueError) as error:
        problem = describe(error).splitlines()[0]
        raise SettingError("model.name", f"can't load {settings.name} as a {blueprint.kind} model. {problem}") from None
    if blueprint.adapter and (blueprint.adapter / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(blueprint.adapter)
    if config.model_type == "vision-encoder-decoder" and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = config.decoder_start_token_id
    if _quantised_with(model.config) in _UNPACKED:
        del model.config.quantization_config  # or the export would claim it
    model.missing_weights = missing
    return model, not missing


def _quantised_with(config: PreTrainedConfig) -> str | None:
    found = getattr(config, "quantization_config", None)
    return found and str((found if isinstance(found, dict) else found.to_dict()).get("quant_method", "bitsandbytes"))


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

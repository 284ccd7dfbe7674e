"""Building a model from its blueprint: loading the weights, adding an adapter, freezing layers and sharding."""

from __future__ import annotations

import copy
import fnmatch
import json
import logging
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate import init_empty_weights

from genexp.core import ranks
from genexp.core.errors import SettingError, describe, unknown
from genexp.models import quantizing, tiny
from genexp.models.adapters import Unlearned, with_adapter
from genexp.models.blueprint import Blueprint, missing_package
from genexp.models.deferred import DeferredWeights, saved_dtype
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
# transformers can dequantise these formats while it loads them. gpt-oss and DeepSeek-V3 are published in them.
DEQUANTISABLE = ("mxfp4", "fp8")
_CPU = torch.device("cpu")


def load_model(
    blueprint: Blueprint,
    device: torch.device,
    fsdp: FsdpSettings,
    mixed_dtype: torch.dtype | None = None,
    *,
    training: bool = False,
) -> PreTrainedModel:
    """Return the model in eval mode, sharded or on `device`. Every rank must call this.

    `mixed_dtype` is the type to compute in under mixed precision.
    """
    settings, method = blueprint.settings, quantisation_method(blueprint.config)
    settings.check_quantize(fsdp.enabled, trains_whole_model=training and not (settings.adapter or blueprint.adapter))
    stays_quantised = method is not None and method not in DEQUANTISABLE
    if stays_quantised and (training or fsdp.enabled) and not settings.quantize:
        is_nf4 = quantizing.is_published_in_nf4(blueprint.config)
        raise SettingError(
            "model.name",
            f"{blueprint.settings.name} is quantised with {method}, which genexp can't train or shard. "
            + ("For QLoRA, set model.quantize=nf4 and model.lora=true." if is_nf4 else "Use the unquantised model."),
        )
    # With efficient loading only rank 0 reads the weights. The others receive them while sharding.
    empty = fsdp.efficient_loading and ranks.rank() > 0
    deferred = DeferredWeights()
    base = _load_deferred(blueprint, deferred) if fsdp.enabled and not empty else None
    if base is None:
        base = load_base(blueprint, empty, device, mixed_dtype)
    untrained = _untrained_tokens(base, blueprint) if training else []
    missing = ranks.from_first(base.missing_weights) if training else []
    model = with_adapter(base, blueprint, empty, Unlearned(untrained, missing))
    freeze_parts(model, blueprint.settings.freeze)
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
    # Rank 0 may be the only rank that drew random weights, so the ranks' random states are brought back in step.
    transformers.set_seed(ranks.from_first(int(torch.randint(2**31, ()))))
    return model.eval()


def _untrained_tokens(base: PreTrainedModel, blueprint: Blueprint) -> list[int]:
    """Return the taught tokens that the base never learned. Only rank 0 looks, as the others may have no weights."""
    has_weights = ranks.rank() == 0 and not _is_whole_in_checkpoint(blueprint)
    return ranks.from_first(untrained_tokens(base, blueprint.taught_tokens) if has_weights else [])


def published_generation_config(blueprint: Blueprint) -> transformers.GenerationConfig:
    """Return the generation config that `from_pretrained` gives the base model."""
    settings = blueprint.settings
    if settings.name != tiny.NAME:
        with suppress(OSError):  # many models have no generation config of their own
            return transformers.GenerationConfig.from_pretrained(settings.name, revision=settings.revision)
    return transformers.GenerationConfig.from_model_config(blueprint.config)


def load_base(
    blueprint: Blueprint, empty: bool = False, device: torch.device = _CPU, mixed_dtype: torch.dtype | None = None
) -> PreTrainedModel:
    """Return the transformers model, without any adapter. With `empty`, its weights are on the meta device.

    Only a quantised model is loaded straight onto `device`, and has `mixed_dtype` built into its layers.
    """
    dtype = getattr(torch, blueprint.settings.dtype)
    if blueprint.settings.quantize:
        model = _load_quantised(blueprint, dtype, device, mixed_dtype or dtype)
    else:
        model = _load(blueprint, empty, dtype)
    if blueprint.embedding_rows:
        grow_embeddings(model, blueprint.embedding_rows)
    return model


def _load_quantised(
    blueprint: Blueprint, dtype: torch.dtype, device: torch.device, compute_dtype: torch.dtype
) -> PreTrainedModel:
    if _is_whole_in_checkpoint(blueprint):
        raise SettingError("model.quantize", f"can't quantise the checkpoint {blueprint.checkpoint}. Export it first.")
    blueprint = replace(blueprint, config=copy.deepcopy(blueprint.config))
    options = quantizing.loading_options(blueprint.config, compute_dtype, device)
    with tempfile.TemporaryDirectory() as folder:
        if blueprint.settings.name == tiny.NAME:  # transformers quantises only weights that it reads from files.
            _load(blueprint, False, dtype).save_pretrained(folder)
            blueprint = replace(blueprint, settings=replace(blueprint.settings, name=folder))
        model = _load(blueprint, False, dtype, options)
    quantizing.prepare(model)
    if blueprint.dequantised:
        quantizing.dequantise(model, dtype)
    return model


def _load_deferred(blueprint: Blueprint, deferred: DeferredWeights) -> PreTrainedModel | None:
    """Return the base model with placeholder weights, which `deferred` fills in during sharding.

    Return None where that might not give exactly the weights that `load_base` gives.
    """
    settings = blueprint.settings
    adapter_config = json.loads((blueprint.adapter / "adapter_config.json").read_bytes()) if blueprint.adapter else {}
    adapter_reads_base = adapter_config.get("use_dora") or isinstance(adapter_config.get("init_lora_weights"), str)
    has_random_weights = blueprint.new_head or settings.name == tiny.NAME
    has_custom_code = settings.trust_remote_code or settings._target_
    if has_random_weights or adapter_reads_base or has_custom_code or quantisation_method(blueprint.config):
        return None

    run_dtype = getattr(torch, settings.dtype)
    source = None
    if not _is_whole_in_checkpoint(blueprint):
        file_dtype = saved_dtype(settings)
        if file_dtype is None:
            return None
        source = _load(blueprint, empty=False, dtype=file_dtype)
        if source.missing_weights:
            return None
        # In half precision, `from_pretrained` keeps some weights in float32, and an empty model doesn't.
        if run_dtype != torch.float32 and any(parameter.dtype != file_dtype for parameter in source.parameters()):
            return None

    model = _load(blueprint, empty=True, dtype=run_dtype)
    # PEFT copies these modules when it adds the adapter, so they need their real weights by then.
    modules_to_save = settings.adapter.modules_to_save if settings.adapter else ()
    deferred.adopt(model, source, needed_now=adapter_config.get("modules_to_save") or modules_to_save)
    model.name_or_path = model.config.name_or_path = settings.name
    if blueprint.embedding_rows:
        grow_embeddings(model, blueprint.embedding_rows)
    return model


def _is_whole_in_checkpoint(blueprint: Blueprint) -> bool:
    """Return whether a checkpoint supplies all the weights. An adapter's checkpoint lacks those of the base."""
    return blueprint.checkpoint is not None and blueprint.adapter is None


def _load(
    blueprint: Blueprint, empty: bool, dtype: torch.dtype, more_options: dict[str, Any] | None = None
) -> PreTrainedModel:
    """Return the transformers model. Its `missing_weights` names the weights that its files lack."""
    settings = blueprint.settings
    config = copy.deepcopy(blueprint.config)
    auto_class = OwnModel(settings) if settings._target_ else getattr(transformers, _AUTO_CLASSES[blueprint.kind])
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": settings.trust_remote_code, **(more_options or {})}
    if settings.attention:
        options["attn_implementation"] = settings.attention
    if quantisation_method(config) in DEQUANTISABLE:
        config.quantization_config = dict(config.quantization_config, dequantize=True)
    try:
        if empty or _is_whole_in_checkpoint(blueprint) or settings.name == tiny.NAME:
            model = _from_config(auto_class, config, options, blueprint, empty)
        else:
            model = _from_pretrained(auto_class, config, options, blueprint)
    except ImportError as error:
        raise missing_package(settings.name, error) from None
    except (OSError, ValueError) as error:
        problem = describe(error).splitlines()[0]
        raise SettingError("model.name", f"can't load {settings.name} as a {blueprint.kind} model. {problem}") from None
    if blueprint.generation_config is not None:
        model.generation_config = transformers.GenerationConfig.from_dict(blueprint.generation_config)
    elif blueprint.adapter and (blueprint.adapter / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(blueprint.adapter)
    if config.model_type == "vision-encoder-decoder" and model.generation_config.decoder_start_token_id is None:
        model.generation_config.decoder_start_token_id = config.decoder_start_token_id
    if quantisation_method(model.config) in DEQUANTISABLE:
        del model.config.quantization_config  # or the export would claim to be quantised
    return model


def _from_config(
    auto_class: Any, config: PreTrainedConfig, options: dict[str, Any], blueprint: Blueprint, empty: bool
) -> PreTrainedModel:
    """Build the model without reading any weights."""
    settings = blueprint.settings
    with init_empty_weights(include_buffers=False) if empty else nullcontext():
        # `tiny_model` builds a model of any size under a fixed seed, and leaves the run's random state alone.
        model = tiny.tiny_model(config, lambda config: auto_class.from_config(config, **options))
    model.tie_weights()
    if model.can_generate() and (blueprint.checkpoint or settings.name != tiny.NAME):
        with suppress(OSError):  # many models have no generation config of their own
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                blueprint.checkpoint or settings.name, revision=settings.revision
            )
    model.missing_weights = []
    return model


def _from_pretrained(
    auto_class: Any, config: PreTrainedConfig, options: dict[str, Any], blueprint: Blueprint
) -> PreTrainedModel:
    settings = blueprint.settings
    model, loading_info = auto_class.from_pretrained(
        settings.name,
        config=config,
        revision=settings.revision,
        ignore_mismatched_sizes=blueprint.new_head,
        output_loading_info=True,
        use_kernels=False,  # A model built from its config gets no hub kernels, and both must compute alike.
        **options,
    )
    missing = sorted(loading_info["missing_keys"])
    if missing and not blueprint.adapter:
        log.warning(
            "%d weights are not in %s and start at random, such as %s.", len(missing), settings.name, missing[0]
        )
    model.missing_weights = missing
    return model


def quantisation_method(config: PreTrainedConfig) -> str | None:
    quantisation = getattr(config, "quantization_config", None)
    if not quantisation:
        return None
    values = quantisation if isinstance(quantisation, dict) else quantisation.to_dict()
    return str(values.get("quant_method", "bitsandbytes"))


def freeze_parts(model: PreTrainedModel, patterns: tuple[str, ...]) -> None:
    """Freeze the parameters whose dotted name contains a pattern as whole parts, such as `h.0` or `vision_model`."""
    parameters = list(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = [parameter for name, parameter in parameters if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")]
        if not matches:
            parts = {part for name, _ in parameters for part in name.split(".") if not part.isdigit()}
            raise SettingError("model.freeze", unknown("module", pattern, parts))
        for parameter in matches:
            parameter.requires_grad_(False)

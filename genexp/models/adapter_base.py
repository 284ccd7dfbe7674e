"""The base model that an exported adapter names.

PEFT takes the config and the generation config from the base, and never from the adapter's folder. Where the run's
differ, the adapter gets a base of its own, in `base/`, that links to the original's weights. A quantised base is saved
there whole, since an adapter's config can't ask for its base to be quantised.
"""

from __future__ import annotations

import copy
import json
import logging
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from transformers import GenerationConfig

from genexp.codecs.kinds import kind_of
from genexp.core import files
from genexp.models import quantizing, tiny
from genexp.models.blueprint import Blueprint
from genexp.models.building import load_base, published_generation_config
from genexp.models.decoding import save_generation_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

log = logging.getLogger(__name__)

_BASE_FOLDER = "base"
_WEIGHTS_AND_CODE = ("model*.safetensors*", "pytorch_model*.bin*", "*.py")


def record_base_model(
    base: PreTrainedModel, blueprint: Blueprint, generation: GenerationConfig | None, partial: Path, folder: Path
) -> None:
    """Write into the adapter's config the name of a base model that loads as the run's did.

    The adapter is in `partial`, which will become `folder`. `base` is the model inside the adapter, and `generation`
    is the generation config to export.
    """
    settings = blueprint.settings
    needs_own_weights = settings.name == tiny.NAME or _has_other_shapes(base, blueprint)
    differences = _differences(blueprint, generation)
    if needs_own_weights:
        differences.append("shapes of weights")

    is_hub_id = settings.name != tiny.NAME and not Path(settings.name).is_dir()
    if settings.quantize:
        base_name = str(folder.resolve() / _BASE_FOLDER)
        quantizing.save_base(base, partial / _BASE_FOLDER)
        save_generation_config(generation, partial / _BASE_FOLDER)
    elif is_hub_id:
        base_name = settings.name  # A hub id is kept, so that the adapter can be published.
        _warn_of_differences(base_name, differences, folder if generation else None)
    elif differences or blueprint.config.dtype != getattr(torch, settings.dtype):
        base_name = str(folder.resolve() / _BASE_FOLDER)
        if needs_own_weights:
            load_base(blueprint).save_pretrained(partial / _BASE_FOLDER)
        else:
            _link_base(blueprint, partial / _BASE_FOLDER)
        save_generation_config(generation, partial / _BASE_FOLDER)
    else:
        base_name = str(Path(settings.name).resolve())

    path = partial / "adapter_config.json"
    adapter_config = json.loads(path.read_bytes())
    files.write_json(path, adapter_config | {"base_model_name_or_path": base_name, "revision": settings.revision})


def _warn_of_differences(hub_id: str, differences: list[str], generation_config_folder: Path | None) -> None:
    # Lengths need no warning, because callers of `generate` usually pass their own.
    differences = [setting for setting in differences if setting not in ("max_length", "max_new_tokens")]
    if not differences:
        return
    log.warning(
        "PEFT loads %s as it was published, but the run had other %s. For the run's answers, use the merged "
        "model (`python -m genexp export --merge`)%s.",
        hub_id,
        ", ".join(differences),
        f", or give `generate` the generation config in {generation_config_folder}" if generation_config_folder else "",
    )


def _differences(blueprint: Blueprint, generation: GenerationConfig | None) -> list[str]:
    """Return the names of the settings in which the run differs from the published base."""
    names = list(blueprint.settings.config)
    if blueprint.kind == "classifier":
        names.append("labels")
    if generation:
        exported, published = generation.to_dict(), published_generation_config(blueprint).to_dict()
        for name, value in exported.items():
            if value != published.get(name) and not name.startswith(("_", "transformers_version")):
                names.append(name)
    return names


def _has_other_shapes(base: PreTrainedModel, blueprint: Blueprint) -> bool:
    """Return whether the run's base has weights that PEFT can't rebuild from the original's.

    A classifier's replaced head is one case. Grown embeddings are the other: PEFT grows them only to the tokenizer's
    size, and gives an output head's new biases other values than the run did.
    """
    config = blueprint.config
    if blueprint.new_head and kind_of(config, config.architectures or []) == "classifier":
        return True
    if blueprint.embedding_rows <= (getattr(config.get_text_config(), "vocab_size", None) or 0):
        return False
    head = base.get_output_embeddings()
    has_bias = head is not None and any(name.endswith("bias") for name, _ in head.named_parameters())
    return has_bias or blueprint.embedding_rows != len(blueprint.codec.tokenizer)


def _link_base(blueprint: Blueprint, folder: Path) -> None:
    """Fill `folder` with the run's config, and with symlinks to the original's weights and code."""
    config = copy.deepcopy(blueprint.config)
    set_dtype(config, getattr(torch, blueprint.settings.dtype))
    config.save_pretrained(folder)
    original = Path(blueprint.settings.name).resolve()
    for pattern in _WEIGHTS_AND_CODE:
        for path in original.glob(pattern):
            (folder / path.name).symlink_to(path)


def set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    """Set `dtype` in the config and its sub-configs, because `from_pretrained` converts the weights to it."""
    config.dtype = dtype
    for name in config.sub_configs:
        if sub_config := getattr(config, name, None):
            sub_config.dtype = dtype

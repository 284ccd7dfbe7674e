"""A random model of Llama-3.2-1B's shape, and the memory that loading and exporting it takes on each rank."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.measuring import DEVICE, Measurement, Pass, measure
from genexp.core import ranks
from genexp.models.blueprint import open_model
from genexp.models.building import load_model
from genexp.models.export import export_model
from genexp.models.options import FsdpSettings, ModelSettings
from tests.support.models import sharded
from tests.support.ranks import on_ranks

ONE_BILLION = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def save_random_model(folder: str, shape: dict[str, int]) -> None:
    """Save a random bfloat16 model, with a tokenizer whose words are t0, t1 and so on."""
    torch.manual_seed(0)
    options = {"tie_word_embeddings": True, "bos_token_id": 0, "eos_token_id": 0, "max_position_embeddings": 2048}
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.LlamaConfig(**shape, **options), dtype=torch.bfloat16
        )
    transformers.logging.disable_progress_bar()
    model.save_pretrained(folder)
    words = ["<end>", "<unknown>", *(f"t{number}" for number in range(shape["vocab_size"] - 2))]
    tokenizer = Tokenizer(models.WordLevel({word: token_id for token_id, word in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


def loading_and_export() -> Iterator[tuple[str, str, str, Measurement, Measurement]]:
    """Compare loading and exporting float32 shards with the usual way, which holds the whole model on a rank."""
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(1, save_random_model, f"{folder}/model", ONE_BILLION, device=DEVICE)
        for name, ways in {"loading": (_load_whole, _load), "export": (_export_whole, _export)}.items():
            whole, ours = (measure(functools.partial(contender, Path(folder)), sharded=True) for contender in ways)
            yield f"large_model, {name}", "whole", "genexp", whole, ours


def _load(folder: Path) -> Pass:
    return lambda: _loaded(folder) and None


def _loaded(folder: Path) -> transformers.PreTrainedModel:
    blueprint = open_model(ModelSettings(name=str(folder / "model")))
    return load_model(blueprint, torch.device(DEVICE), FsdpSettings(strategy="full_shard"))


def _load_whole(folder: Path) -> Pass:
    load = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, folder / "model", dtype="float32")
    return lambda: sharded(load().to(DEVICE)) and None


def _export(folder: Path) -> Pass:
    model, blueprint = _loaded(folder), open_model(ModelSettings(name=str(folder / "model")))
    return lambda: export_model(model, blueprint, folder / "export")


def _export_whole(folder: Path) -> Pass:
    model = _loaded(folder)

    def work() -> None:
        whole = {name: parameter.full_tensor().cpu() for name, parameter in model.named_parameters()}
        if ranks.rank() == 0:
            model.save_pretrained(folder / "whole", state_dict=whole)

    return work

"""Settings that a checkpoint or an adapter brings with it."""

import huggingface_hub
import peft
import pytest
import transformers

from genexp.core.errors import GenexpError
from genexp.models.blueprint import open_model
from genexp.models.options import ModelSettings
from genexp.models.tiny import tiny_tokenizer
from tests.support.jobs import ROOT

OLD, NEW = "1" * 40, "2" * 40


@pytest.mark.parametrize(("run", "warns"), [("version-1", True), ("version-1-unfinished", False)])
def test_lora_on_a_whole_models_checkpoint_is_not_ignored_silently(run, warns, caplog):
    open_model(ModelSettings(name=str(ROOT / f"tests/stored_runs/{run}/checkpoints/checkpoint-2"), lora=True))
    assert ("model.lora has no effect" in caplog.text) == warns


def test_a_damaged_adapter_config_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model')
    with pytest.raises(GenexpError, match="adapter_config.json is damaged"):
        open_model(ModelSettings(name=str(tmp_path)))


@pytest.mark.parametrize(("in_adapter", "in_config", "layers"), [(OLD, None, 1), (OLD, NEW, 2), (None, OLD, 1)])
def test_a_foreign_adapter_gets_the_revision_of_its_base(tmp_path, monkeypatch, in_adapter, in_config, layers):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for commit, its_layers in ((OLD, 1), (NEW, 2)):
        transformers.GPT2Config(n_layer=its_layers).save_pretrained(tmp_path / "models--a--base/snapshots" / commit)
    peft.LoraConfig(base_model_name_or_path="a/base", revision=in_adapter).save_pretrained(tmp_path / "adapter")
    tiny_tokenizer().save_pretrained(tmp_path / "adapter")
    assert open_model(ModelSettings(name=str(tmp_path / "adapter"), revision=in_config)).config.n_layer == layers

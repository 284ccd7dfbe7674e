"""Settings that a checkpoint or an adapter brings with it."""

import pytest

from genexp.core.errors import GenexpError
from genexp.models.blueprint import open_model
from genexp.models.options import ModelSettings
from tests.support.jobs import ROOT


@pytest.mark.parametrize(("run", "warns"), [("version-1", True), ("version-1-unfinished", False)])
def test_lora_on_a_whole_models_checkpoint_is_not_ignored_silently(run, warns, caplog):
    open_model(ModelSettings(name=str(ROOT / f"tests/stored_runs/{run}/checkpoints/checkpoint-2"), lora=True))
    assert ("model.lora has no effect" in caplog.text) == warns


def test_a_damaged_adapter_config_is_named(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"base_model')
    with pytest.raises(GenexpError, match="adapter_config.json is damaged"):
        open_model(ModelSettings(name=str(tmp_path)))

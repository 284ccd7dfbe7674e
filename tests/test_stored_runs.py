"""Run folders as released versions wrote them. Never regenerate one: add a folder for each new format version."""

import shutil

import pytest
import transformers

from genexp import commands
from genexp.runs import files
from genexp.runs.folder import RunFolder
from tests.support.jobs import ROOT, run
from tests.support.weights import assert_same_weights, curve, losses, sampled


@pytest.fixture(params=range(1, files.FORMAT_VERSION + 1))
def stored(request):
    return RunFolder(ROOT / f"tests/stored_runs/version-{request.param}")


@pytest.fixture
def copy(stored, tmp_path):
    return RunFolder(shutil.copytree(stored.path, tmp_path / "copy"))


def test_it_reports_and_compares(stored, copy, capsys):
    commands.run(["report", str(copy.path)])
    assert sampled(stored, "dates", 4, "references")[0][0] in (copy / "report.html").read_text()
    commands.run(["compare", str(stored.path), str(copy.path)])
    assert "heldout, 3 paired examples" in capsys.readouterr().out


def test_its_checkpoint_exports_to_its_model(stored, tmp_path):
    commands.run(["export", str(stored / "checkpoints/checkpoint-4"), str(tmp_path / "model")])
    assert_same_weights(RunFolder(tmp_path), stored)
    assert transformers.AutoModelForCausalLM.from_pretrained(stored / "model").config.n_layer == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_resumes_to_the_same_end(stored, copy, ranks):
    shutil.rmtree(copy / "checkpoints/checkpoint-4")
    shutil.rmtree(copy / "model")
    (copy / "results.json").unlink()
    run(copy.path, {"resume": "auto"}, base=stored.config(), ranks=ranks)
    assert copy.events()[:3] == stored.events()[:3]
    assert losses(copy) == pytest.approx(losses(stored), rel=1e-5)
    assert curve(copy, "heldout/perplexity") == pytest.approx(curve(stored, "heldout/perplexity"), rel=1e-5)
    assert copy.results()["best"]["step"] == stored.results()["best"]["step"]

"""genexp installed away from its checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from genexp.runs.folder import RunFolder
from tests.support.docs import code_blocks
from tests.support.jobs import ROOT

pytestmark = pytest.mark.reference


def install(folder, source):
    """A new environment that borrows this one's dependencies, but not its editable genexp."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip("install", "--target", packages, source)
    return folder / "bin/python"


def pip(*arguments):
    subprocess.run(
        [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-build-isolation"], check=True
    )


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("genexp", "conf", "pyproject.toml", "README.md", ".gitignore"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    for arguments in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "test"]):
        subprocess.run(["git", *arguments], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_smoke_and_a_users_experiment_run(tmp_path, repository, source):
    if source == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, repository)
    python = install(
        tmp_path / "env", next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{repository.as_uri()}"
    )
    where = subprocess.check_output([python, "-c", "import genexp; print(genexp.__file__)"], cwd=tmp_path, text=True)
    assert Path(where).is_relative_to(tmp_path)

    (tmp_path / "my_conf/experiment").mkdir(parents=True)
    (tmp_path / "my_conf/experiment/mine.yaml").write_text(code_blocks("README.md", "yaml")[0])
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text("text,category\nWhere is my card?,card_arrival\nIt was stolen,lost_card\n")
    experiments = {"smoke": [], "mine": ["--config-dir", "my_conf", "model.name=generated:gpt2"]}
    for name, own in experiments.items():
        if (source, name) == ("git", "smoke"):
            continue  # the user's experiment needs the built-in configs too
        quick = [
            "trainer.max_steps=2",
            "wandb.mode=disabled",
            "launch.device=cpu",
            "launch.nproc=1",
            f"hydra.run.dir={name}",
        ]
        subprocess.run([python, "-m", "genexp", *own, f"+experiment={name}", *quick], cwd=tmp_path, check=True)
        assert RunFolder(tmp_path / name).results()["sharded"]
        assert (tmp_path / name / "report.html").is_file()

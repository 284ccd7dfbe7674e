"""Resuming a damaged run names the damage, and loses nothing that was intact."""

import json
import random
import shutil
from collections import Counter

import pytest

from genexp.app import commands, lifecycle
from genexp.core.errors import GenexpError
from genexp.runs.config import parse_config
from genexp.runs.folder import RunFolder
from tests.support.jobs import OVERFITTING, ROOT, merged, run
from tests.support.weights import assert_same_weights, without_timings

JOB = merged(
    OVERFITTING, {"trainer": {"max_steps": 14, "save_steps": 4, "lr_scheduler_type": "constant", "learning_rate": 1e-2}}
)
RESUME = {"resume": "auto"}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    done = run(tmp_path_factory.mktemp("whole"), base=JOB)
    assert done.results()["best"]["step"] == 12
    return done


@pytest.fixture
def unfinished(whole, tmp_path):
    """As if it had been killed just before its export."""
    folder = shutil.copytree(whole.path, tmp_path / "run")
    shutil.rmtree(folder / "model")
    (folder / "results.json").unlink()
    return RunFolder(folder)


def cut(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    return path


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.path.rglob("*") if path.is_file()}


def assert_ends_as(done, whole):
    assert_same_weights(done, whole)
    assert list(map(without_timings, done.events())) == list(map(without_timings, whole.events()))


def test_with_no_whole_checkpoint_it_refuses_and_changes_nothing(unfinished):
    for path in unfinished.path.glob("checkpoints/*/weights/*.distcp"):
        cut(path)
    before = snapshot(unfinished)
    with pytest.raises(GenexpError, match=r"checkpoint-14/weights/__0_0.distcp is damaged"):
        run(unfinished.path, RESUME, base=JOB)
    assert snapshot(unfinished) == before


@pytest.mark.parametrize("damage", ["the newest", "the best", "zeros", "metrics.jsonl"])
def test_it_names_the_damage_and_ends_as_the_whole_run(unfinished, whole, damage):
    step = whole.results()["best"]["step"] if damage == "the best" else 14
    path = unfinished / (damage if "." in damage else f"checkpoints/checkpoint-{step}/weights/__0_0.distcp")
    path.write_bytes(bytes(path.stat().st_size)) if damage == "zeros" else cut(path, 0.1)
    samples = {path: content for path, content in snapshot(unfinished).items() if "samples" in path.parts}
    done = run(unfinished.path, RESUME, base=JOB)
    assert f"{path} is damaged" in (done / "logs/rank0.log").read_text()
    assert_ends_as(done, whole)
    assert snapshot(done).items() >= samples.items()


def test_a_finished_run_with_a_damaged_best_checkpoint_keeps_its_results(whole, tmp_path):
    folder = RunFolder(shutil.copytree(whole.path, tmp_path / "run"))
    best = whole.results()["best"]["step"]
    for path in folder.path.glob("checkpoints/*"):
        if path.name not in ("checkpoint-14", f"checkpoint-{best}"):
            shutil.rmtree(path)
    cut(folder / f"checkpoints/checkpoint-{best}/weights/__0_0.distcp")
    with pytest.raises(GenexpError, match=f"checkpoint-{best}/weights/__0_0.distcp is damaged"):
        run(folder.path, RESUME, {"trainer": {"max_steps": 16}}, base=JOB)
    assert folder.results() == whole.results()


def test_a_best_checkpoint_that_is_damaged_in_mid_run_costs_no_training(tmp_path, whole):
    best = whole.results()["best"]["step"]

    def damage_later():
        from genexp.training.trainer import RunTrainer

        step = RunTrainer.training_step

        def damaging(self, *args):
            if self.state.global_step == 13:
                cut(tmp_path / f"checkpoints/checkpoint-{best}/weights/__0_0.distcp")
            return step(self, *args)

        RunTrainer.training_step = damaging

    with pytest.raises(GenexpError, match="best step can't be exported.*is damaged.*step 14 is intact"):
        run(tmp_path, {"trainer": {"save_steps": None}}, base=JOB, before=damage_later)


def test_a_released_run_with_cut_events_falls_back_and_keeps_its_samples(tmp_path):
    stored = RunFolder(ROOT / "tests/stored_runs/version-1")
    folder = RunFolder(shutil.copytree(stored.path, tmp_path / "run"))
    (folder / "results.json").unlink()
    (folder / "metrics.jsonl").write_text(json.dumps(stored.events()[0])[:40])
    with pytest.raises(GenexpError, match="metrics.jsonl is damaged"):
        run(folder.path, RESUME, base=stored.config())
    assert folder.sample_steps("dates") == [0, 2, 4]


@pytest.mark.parametrize("name", ["run.json", "config.yaml", "results.json"])
def test_a_damaged_record_is_named(whole, tmp_path, name):
    folder = RunFolder(shutil.copytree(whole.path, tmp_path / "run"))
    lines = (folder / name).read_text().splitlines(keepends=True)
    (folder / name).write_text("".join(lines[:-3]))
    with pytest.raises(GenexpError, match=f"{name} is damaged"):
        run(folder.path, RESUME, base=JOB)


def test_compare_refuses_samples_that_lost_their_end(whole, unfinished):
    path = unfinished.samples_path("heldout", 14)
    path.write_text(path.read_text().splitlines(keepends=True)[0])
    with pytest.raises(GenexpError, match="step-14.jsonl is damaged"):
        commands.run(["compare", str(whole.path), str(unfinished.path), "--step", "14"])


def damage_at_random(folder, generator):
    """Returns the files that are still intact."""
    intact = snapshot(folder)
    records = [path for path in intact if path.parent == folder.path and path.name != ".lock"]
    for _ in range(generator.randint(1, 4)):
        pool = [path for path in (records if generator.random() < 0.15 else sorted(intact)) if path in intact]
        path = generator.choice(sorted(pool))
        content = bytearray(intact.pop(path))
        match generator.choice(["cut", "delete", "zeros", "byte"] if content else ["delete"]):
            case "cut":
                cut(path, generator.random())
            case "delete":
                path.unlink()
            case "zeros":
                path.write_bytes(bytes(len(content)))
            case "byte":
                content[generator.randrange(len(content))] = 0xFF
                path.write_bytes(content)
    rewritten = ("run.json", "config.yaml", "report.html", "rank0.log", ".lock")
    return Counter((path.name, content) for path, content in intact.items() if path.name not in rewritten)


def lost(intact, folder):
    return [name for name, _ in intact - Counter((path.name, content) for path, content in snapshot(folder).items())]


@pytest.mark.parametrize("seed", range(60))
def test_random_damage_loses_nothing_that_was_intact(unfinished, seed):
    from genexp.runs import recovery

    intact = damage_at_random(unfinished, random.Random(seed))
    job = lifecycle.Job(values=merged(JOB, RESUME), folder=unfinished, overrides=[], sweep=None)
    before, refusal = snapshot(unfinished), None
    try:
        with lifecycle.open_run(job, parse_config(job.values)):
            recovery.rewind(unfinished, recovery.find_restart(unfinished))
    except GenexpError as error:
        refusal = str(error)
    assert not lost(intact, unfinished)
    if refusal:
        assert str(unfinished.path) in refusal
        assert snapshot(unfinished).items() >= before.items()


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_run_that_survives_random_damage_ends_as_the_whole_run(unfinished, whole, seed):
    generator = random.Random(seed)
    for path in generator.sample(sorted(unfinished.path.glob("checkpoints/checkpoint-1[24]/**/*.*")), 2):
        cut(path, generator.random())
    cut(unfinished / "metrics.jsonl", generator.random())
    assert_ends_as(run(unfinished.path, RESUME, base=JOB), whole)

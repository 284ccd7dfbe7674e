"""The command line and its configs. None of these starts a rank."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from genexp.app import devices
from genexp.app.command_line import BUILT_IN_CONFIGS, parse_arguments
from genexp.core.errors import GenexpError
from genexp.runs.config import parse_config
from tests.support.commands import command
from tests.support.jobs import SHARDED, TINY_JOB, composed, merged


@pytest.mark.parametrize(
    "path", sorted(BUILT_IN_CONFIGS.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_every_shipped_config_composes(path):
    group, name = path.parent.name, path.stem
    config = composed(f"+{group}={name}") if group == "experiment" else None
    if group in ("model", "fsdp", "trainer", "data", "sweep"):
        config = composed("+experiment=smoke", "mode=eval", f"{group}={name}")
    elif group == "eval":
        config = composed("data=dates", f"eval=[{name}]")
        assert [evaluator.removesuffix("_harness") for evaluator in config.evaluators] == [name]
    assert config.evaluators


def test_presets_compose_and_overrides_are_typed_as_people_would():
    config = composed(
        "data.path=my données [v2]/a.csv",
        "data.prompt=Q: {{question}} (short)",
        "data.target=answer",
        "eval=[perplexity,exact_match]",
        "eval.exact_match.generate.num_beams=2",
        "trainer.eval_steps=5",
    )
    assert config.data.path == config.evaluators["perplexity"].data.path == "my données [v2]/a.csv"
    assert config.evaluators["exact_match"].data.prompt == "Q: {{question}} (short)"
    assert (config.evaluators["exact_match"].generate.num_beams, config.trainer["eval_steps"]) == (2, 5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.learnig_rate=1", "trainer.learnig_rate: unknown key 'learnig_rate'. Did you mean 'learning_rate'?"),
        ("trainer.max_steps=many", "trainer.max_steps: expected a whole number, got 'many'"),
        ("modle.name=x", "Did you mean 'model'?"),
        ("fsdp=ful_shard", "Did you mean 'full_shard'?"),
        ("eval.dates.type=exact_mach", "eval.dates.type: unknown evaluator 'exact_mach'. Did you mean 'exact_match'?"),
        ("eval.date.data.limit=4", "Or did you mean eval.dates?"),
        ("eval.dates.generate.max_tokens=3", "Did you mean 'max_new_tokens'?"),
        ("eval.dates.data.target=isso", "unknown column 'isso'. Did you mean 'iso'?"),
        ("data.path=missing.csv", "data: missing.csv: no such file."),
        ("select=dates/exact_mach", "select: unknown metric 'dates/exact_mach'. Did you mean 'dates/exact_match'?"),
        ("trainer.load_best_model_at_end=true", "Use select."),
        ("resume=nowhere", "nowhere is not a run folder"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_run(tmp_path, override, message):
    output = command(*([] if "resume" in override else ["+experiment=smoke"]), override, cwd=tmp_path, status=1)
    assert message in output
    assert len(output.splitlines()) == 1
    assert not list(tmp_path.glob("outputs/*"))


def test_a_users_config_cannot_be_shadowed_silently(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/smoke.yaml").touch()
    with pytest.raises(GenexpError, match="has the name of a built-in config"):
        parse_arguments(["--config-dir", str(tmp_path), "+experiment=smoke"])


def placed(gpus, *layers):
    return devices.place(parse_config(merged(TINY_JOB, {"launch": {"device": "auto"}}, *layers)), gpus)


def test_placement():
    gpus = ["0", "1", "2"]
    assert placed([]) == ("cpu", 1, [])
    assert placed([], SHARDED) == ("cpu", 2, [])
    assert placed(gpus) == ("cuda", 3, gpus)
    assert placed(gpus, SHARDED, {"launch": {"device": "cpu"}}) == ("cpu", 2, [])
    with pytest.raises(GenexpError, match="launch.device: asks for CUDA"):
        placed([], {"launch": {"device": "cuda"}})
    with pytest.raises(GenexpError, match="fsdp.cpu_offload"):
        placed([], SHARDED, {"fsdp": {"cpu_offload": True}})


def test_parallel_jobs_never_share_a_gpu(tmp_path, monkeypatch):
    from concurrent.futures import ThreadPoolExecutor, wait

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(devices, "_uuids", lambda: ["GPU-a", "GPU-b", "GPU-c"])

    def reserve(count):
        with devices.reserve_gpus(["0", "1", "2"], count) as held:
            return held

    with ThreadPoolExecutor() as pool:
        with devices.reserve_gpus(["0", "1", "2"], 2) as first:
            assert (first, reserve(1)) == (["0", "1"], ["2"])
            waiting = pool.submit(reserve, 2)
            assert not wait([waiting], timeout=0.3).done
        assert waiting.result() == ["0", "1"]


def test_jobs_that_slurm_gave_different_gpus_do_not_wait_for_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waits"))
    own = iter(["GPU-a", "GPU-b"])
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(uuid=next(own)))
    with devices.reserve_gpus(["0"], 1) as first, devices.reserve_gpus(["0"], 1) as second:
        assert first == second == ["0"]


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        (
            "genexp.app.hydra_app, genexp.evaluators.captioning, genexp.evaluators.text_overlap",
            {"torch", "transformers"},
        ),
        ("genexp.evaluation.api, genexp.evaluators.perplexity", {"hydra", "wandb", "transformers.trainer"}),
    ],
)
def test_the_launcher_loads_no_torch_and_the_python_api_no_hydra(modules, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {modules}; print(*sys.modules)"], text=True)
    assert not absent & set(loaded.split())


def test_vars_serve_several_keys_and_only_a_near_name_is_suggested():
    config = composed("+experiment=smoke", "vars.n=3", "trainer.max_steps=${vars.n}", "data.limit=${vars.n}")
    assert (config.trainer["max_steps"], config.data.limit) == (3, 3)
    with pytest.raises(GenexpError, match="unknown key 'zebra'. Choose from"):
        composed("+experiment=smoke", "zebra=1")

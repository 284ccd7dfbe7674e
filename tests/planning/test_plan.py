"""`mode=plan`: its counts against independent ones, its advice, and the command."""

import json
import math
import subprocess
import sys

import pytest
import torch
import transformers
from omegaconf import OmegaConf

from genexp.core.errors import SettingError
from genexp.data.spec import DataSpec
from genexp.planning import sampling
from genexp.planning.optimizers import optimizer_memory
from genexp.planning.skeleton import Weight
from genexp.planning.summary import summarise_plan
from genexp.runs.config import parse_config
from tests.planning.jobs import LLAMA_70B, LORA, QWEN3_8B, SHARDED, SMALL, job
from tests.support.jobs import composed, merged
from tests.support.models import ARCHITECTURES

GB = 2**30


def planned(values, *layers, **plan):
    return summarise_plan(parse_config(merged(values, {"mode": "plan", "plan": plan}, *layers)))


def questions(rows, max_new_tokens=1000, **options):
    data = [{"question": f"{number:05} " + "q" * 94, "answer": "a", "source": number // 4} for number in range(rows)]
    evaluator = {
        "type": "exact_match",
        "data": {"rows": data, "prompt": "question", "target": "answer"},
        "generate": {"max_new_tokens": max_new_tokens},
    }
    return {"eval": {"dev": evaluator | options}}


def test_weights_state_and_tokens_are_those_of_the_published_model(tmp_path):
    plan = planned(job(tmp_path, QWEN3_8B, SHARDED, questions(400)), gpus=8)
    parameters = 8_190_735_360
    assert plan["parameters"] == plan["trained_parameters"] == parameters
    training, evaluation = plan["training"], plan["eval"]["dev"]
    assert training["parts_gb"]["weights"] == pytest.approx(4 * parameters / 8 / GB)
    assert training["parts_gb"]["optimizer"] == pytest.approx(8 * parameters / 8 / GB)
    assert training["tokens"] == 3 * 4 * 8 * 1024
    assert (evaluation["weights"], evaluation["rows_in_flight"]) == ("gathered", 50)
    assert evaluation["parts_gb"]["working_weights"] == pytest.approx(2 * parameters / GB)
    assert (evaluation["input_tokens"], evaluation["max_new_tokens"]) == (400 * 100, 400 * 1000)
    # 51 rows of five pages, at 144 KiB a token.
    assert evaluation["parts_gb"]["kv_cache"] == pytest.approx(51 * 5 * 256 * 144 * 1024 / GB)
    assert plan["fits"]
    assert not plan["changes"]


def test_70b_is_evaluated_sharded_and_needs_no_training_data(tmp_path):
    values = job(tmp_path, LLAMA_70B, SHARDED, questions(8), {"model": {"dtype": "bfloat16"}})
    del values["data"]
    plan = planned(values, gpus=8)
    assert plan["training"] is None
    assert plan["trained_parameters"] == 0
    assert plan["fits"]
    assert plan["eval"]["dev"]["weights"] == "sharded"
    assert plan["eval"]["dev"]["parts_gb"]["weights"] == pytest.approx(2 * 70_553_706_496 / 8 / GB)


CHECKPOINTING = "trainer.activation_checkpointing=true"
if transformers.__version__.startswith("5.17."):
    CHECKPOINTING = "trainer.gradient_checkpointing=true"


@pytest.mark.parametrize(
    ("layers", "rows", "machine", "first_keys"),
    [
        ([], 8, {"memory_gb": 3.7}, ["trainer.per_device_train_batch_size=4", "trainer.gradient_accumulation_steps=2"]),
        ([], 1, {"memory_gb": 1.8, "gpus": 4}, ["fsdp.strategy=full_shard"]),
        ([LORA], 1, {"memory_gb": 0.6}, [CHECKPOINTING]),
        ([], 1, {"memory_gb": 1.4}, ["model.lora=true"]),
    ],
)
def test_the_named_change_makes_the_job_fit(tmp_path, layers, rows, machine, first_keys):
    values = job(tmp_path, SMALL, *layers, rows=rows)
    plan = planned(values, **machine)
    assert not plan["fits"]
    assert plan["changes"][0]["overrides"] == first_keys
    for change in plan["changes"]:
        after = planned(values, OmegaConf.from_dotlist(change["overrides"]), **machine)
        assert after["fits"]
        assert after["peak_gb"] == pytest.approx(change["peak_gb"])


def test_a_job_that_can_never_fit_says_so(tmp_path):
    plan = planned(job(tmp_path, SMALL), memory_gb=0.001)
    assert not plan["fits"]
    assert plan["changes"] == []


@pytest.mark.parametrize(("options", "draws"), [({}, 400), ({"cluster_by": "source"}, 100)])
def test_it_gives_the_smallest_difference_that_the_rows_detect(tmp_path, options, draws):
    sensitivity = planned(job(tmp_path, SMALL, questions(400, **options)))["eval"]["dev"]["sensitivity"]
    # The textbook's rule for a paired test at 5% with 80% power: 2.8 standard errors.
    assert sensitivity["smallest_detectable"] == pytest.approx(2.8 * math.sqrt(0.2 / draws), rel=0.02)
    assert sensitivity["rows_for_one_point"] == pytest.approx(400 / draws * 0.2 * (2.8 / 0.01) ** 2, rel=0.01)
    assert sensitivity["rows_for_two_points"] == pytest.approx(sensitivity["rows_for_one_point"] / 4, rel=0.01)


def test_large_data_is_sampled_and_its_longest_row_is_found(tmp_path):
    lengths = [20 + number % 50 for number in range(10_000)]
    lengths[7777] = 3000
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"question": "q" * length, "answer": "a"}) + "\n" for length in lengths))
    values = job(tmp_path, SMALL, {"trainer": {"max_steps": -1, "num_train_epochs": 2}})
    values["data"] = {"path": str(path), "prompt": "question", "target": "answer"}
    plan = planned(values, gpus=2)
    added = 3  # A space, the answer and the end token.
    assert plan["training"]["longest_sequence"] == 3000 + added
    assert plan["training"]["steps"] == 2 * 10_000 / 8
    assert plan["training"]["tokens"] == pytest.approx(2 * (sum(lengths) + added * 10_000), rel=0.04)
    assert "data is sized from 2,000 of its 10,000 rows." in plan["notes"]


@pytest.mark.parametrize(
    ("options", "rows"), [({}, 5000), ({"split": "train[:90%]"}, 4500), ({"limit": 3000, "shuffle": True}, 3000)]
)
def test_rows_that_there_is_no_time_to_read_are_counted(tmp_path, options, rows):
    path = tmp_path / "train.jsonl"
    path.write_text('{"text": "one row"}\n' * 5000)
    survey = sampling.survey(DataSpec(path=str(path), text="text", **options), seconds=0)
    assert (survey.rows, survey.is_lower_bound, survey.was_read_whole) == (rows, False, False)


def test_rows_that_cannot_be_counted_are_a_lower_bound(tmp_path):
    (tmp_path / "rows.csv").write_text("text,number\n" + "one row,1\n" * 5000)
    survey = sampling.survey(DataSpec(path=str(tmp_path / "rows.csv"), text="text"), seconds=0)
    assert survey.is_lower_bound
    assert survey.rows < 5000


@pytest.mark.parametrize("name", ["adamw_torch", "adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop"])
def test_an_optimizers_state_is_that_of_the_real_one(name, tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), optim=name, use_cpu=True)
    optimizer_class, options = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
    parameters = [torch.nn.Parameter(torch.ones(shape)) for shape in ((30, 50), (70,), (3, 20, 40))]
    optimizer = optimizer_class(parameters, **options)
    sum(parameter.sum() for parameter in parameters).backward()
    optimizer.step()
    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    weights = [Weight(tuple(weight.shape), weight.numel(), weight.dtype, True, False) for weight in parameters]
    assert optimizer_memory(name, weights).state == sum(tensor.nbytes for tensor in tensors if tensor.dim())


def test_what_is_not_modelled_is_said(tmp_path):
    notes = planned(job(tmp_path, SMALL, {"trainer": {"optim": "lomo", "torch_compile": True}}))["notes"]
    assert any("optimizer" in note for note in notes)
    assert any("torch_compile" in note for note in notes)


@pytest.mark.parametrize(
    ("layer", "key"),
    [
        ({"plan": {"gpus": 0}}, "plan.gpus"),
        ({"plan": {"memory_gb": 0}}, "plan.memory_gb"),
        ({"plan": {"gpus": 6}, "fsdp": {"strategy": "hybrid_shard", "shard_size": 4}}, "fsdp.shard_size"),
        ({"data": {"rows": None}}, "data.path"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, layer, key):
    with pytest.raises(SettingError, match=key):
        planned(job(tmp_path, SMALL), layer)


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture_can_be_planned(tmp_path, architecture):
    sizes = {"model_type": architecture, "vocab_size": 257, "pad_token_id": None} | ARCHITECTURES[architecture]
    heldout = {"eval": {"heldout": {"type": "perplexity", "data": {"rows": [{"text": "some text"}]}}}}
    values = job(tmp_path, sizes, questions(4, max_new_tokens=8), heldout, tokens=32)
    plan = planned(values)
    assert planned(values, {"trainer": {"per_device_train_batch_size": 64}})["peak_gb"] > plan["training"]["peak_gb"]
    assert all(evaluator["parts_gb"]["activations"] > 0 for evaluator in plan["eval"].values())


@pytest.mark.reference
@pytest.mark.parametrize("experiment", ["captioning", "chat_lora", "classification", "seq2seq", "tool_calling"])
def test_every_kind_of_model_can_be_planned(experiment):
    plan = summarise_plan(composed(f"+experiment={experiment}", "mode=plan"))
    assert plan["fits"]
    assert plan["training"]["peak_gb"] > 4 * plan["trained_parameters"] / GB
    assert plan["eval"]


@pytest.mark.slow
def test_the_command_writes_its_json_and_no_run_folder(tmp_path):
    command = [sys.executable, "-m", "genexp", "+experiment=smoke", "mode=plan", "plan.output=sizes/plan.json"]
    command += ["plan.gpus=2", "plan.memory_gb=24", "launch.device=cuda", "fsdp=full_shard", "fsdp.cpu_offload=true"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    plan = json.loads((tmp_path / "sizes/plan.json").read_text())
    assert plan["fits"] is True
    assert f"It fits: tensors take {plan['peak_gb']:.2f} GiB" in done.stdout
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["plan.json"]
    assert not list(tmp_path.glob("outputs/*"))

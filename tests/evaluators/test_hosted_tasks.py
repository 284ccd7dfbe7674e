"""`type: lm_eval`, against lm-eval itself."""

import logging
import math
import time

import pytest
import transformers

from genexp.app.resolvers import direction_of
from genexp.core import ranks
from genexp.core.errors import GenexpError
from genexp.evaluators.harness.loading import load_tasks
from genexp.models.export import export_checkpoint
from genexp.runs.config import parse_config
from tests.support.commands import command
from tests.support.harness import assert_as_lm_eval, by_lm_eval, public_tasks, write_group, write_rows, write_task
from tests.support.jobs import SHARDED, forbid_loading, run
from tests.support.models import causal_model, evaluated, sharded, texts, tiny_tokenizer
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow

ROWS = [{"q": q, "options": texts([1, 3, 2], seed=len(q)), "gold": len(q) % 3} for q in texts(range(4, 15))]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """One of each request type, a group, and one that runs code."""
    folder = tmp_path_factory.mktemp("tasks")
    files = {"train": write_rows(folder / "a.jsonl", ROWS[:6]), "test": write_rows(folder / "b.jsonl", ROWS[6:])}
    common = {"test_split": "test", "fewshot_split": "train", "doc_to_text": "Q: {{q}}\nA:"}
    choice = common | {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold"}
    write_task(folder, "pick", files, **choice)
    write_task(folder, "pick_more", {"train": files["test"], "test": files["train"]}, **choice)
    write_group(folder, "picks", ["pick", "pick_more"])
    write_task(folder, "risky", files, unsafe_code=True, **choice)
    first_letter = [{"function": "regex", "regex_pattern": "([a-z])"}, {"function": "take_first"}]
    writing = {"doc_to_target": "{{options[0]}}", "generation_kwargs": {"until": ["e"], "max_gen_toks": 12}}
    write_task(folder, "write", files, **common, **writing, filter_list=[{"name": "letter", "filter": first_letter}])
    write_task(folder, "named_late", files, **common, **writing, process_results="PLACEHOLDER")
    (folder / "late.py").write_text("def scores(doc, results):\n    return {'pass@1': len(results[0])}")
    late = folder / "named_late.yaml"
    late.write_text(late.read_text().replace("PLACEHOLDER", "!function late.scores"))
    rolling = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{(q ~ ' ') * 25}}"}
    write_task(folder, "one_word", files, **common | rolling | {"doc_to_target": "{{q * 50}}"}, num_fewshot=0)
    write_task(folder, "read", files, **common | rolling, num_fewshot=0)
    return {"type": "lm_eval", "include_path": str(folder), "tasks": ["picks", "write", "read"], "num_fewshot": 2}


def hosted(size, load, config):
    def work():
        model, tokenizer = load()
        result = evaluated(sharded(model) if size > 1 else model, config, tokenizer)
        return result.metrics, result.samples

    return on_ranks(size, work, threads=2 // size)[0]


def test_rank_0_has_loaded_a_task_before_any_other_rank_begins(tasks, tmp_path):
    def work():
        import datasets

        load_dataset = datasets.load_dataset

        def slow_download(*arguments, **options):
            was_cached = (tmp_path / "cached").exists()
            if not was_cached:
                (tmp_path / f"downloaded by {ranks.rank()}").touch()
                time.sleep(2)
            dataset = load_dataset(*arguments, **options)
            (tmp_path / "cached").touch()
            return dataset

        datasets.load_dataset = slow_download
        return list(load_tasks(["pick"], [tasks["include_path"]], unsafe_code=False).tasks)

    assert on_ranks(3, work) == [["pick"]] * 3
    assert [path.name for path in tmp_path.glob("downloaded*")] == ["downloaded by 0"]


def test_a_task_that_rank_0_cannot_load_fails_on_every_rank(tasks):
    def work():
        with pytest.raises(GenexpError, match="runs the code that the model writes"):
            load_tasks(["risky"], [tasks["include_path"]], unsafe_code=False)

    on_ranks(2, work, timeout=60)


def pretrained(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(name)


def expected_of(load, config):
    def work():
        found = by_lm_eval(*load(), config)
        return {"results": found["results"], "samples": found["samples"]}

    return on_ranks(1, work, threads=2)[0]


def test_a_huge_perplexity_a_metric_named_late_and_own_generation_settings(tasks):
    config = tasks | {"tasks": ["one_word", "named_late"], "generate": {"max_new_tokens": 1, "stop": []}}
    (result,) = on_ranks(1, lambda: evaluated(causal_model(), config))
    assert result.metrics["one_word/byte_perplexity"] < result.metrics["one_word/word_perplexity"] == math.inf
    assert (result.metrics["named_late/pass@1"], result.declared["named_late/pass@1"].better) == (1, "higher")


def test_a_gold_answer_outside_the_choices_is_wrong_as_in_lm_eval_and_named(tmp_path):
    rows = [row | {"gold": gold} for row, gold in zip(ROWS, [0, 3, -1, 1, 2], strict=False)]
    fields = {"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_choice": "options", "doc_to_target": "gold"}
    write_task(tmp_path, "gaps", {"test": write_rows(tmp_path / "a.jsonl", rows)}, test_split="test", **fields)
    config = {"type": "lm_eval", "include_path": str(tmp_path), "tasks": ["gaps"]}

    def work():
        logging.getLogger("genexp").addHandler(logging.FileHandler(tmp_path / "log"))
        result = evaluated(causal_model(), config)
        assert_as_lm_eval(result.metrics, result.samples, by_lm_eval(causal_model(), tiny_tokenizer(), config))
        return [len(row["references"]) for row in result.samples]

    assert on_ranks(1, work) == [[1, 0, 0, 1, 1]]
    assert "gaps: in 2 documents, such as document 1, the gold" in (tmp_path / "log").read_text()


def test_every_request_type_equals_lm_eval_in_mid_training(tmp_path, tasks):
    causal_model().save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    layer = {"model": {"name": str(tmp_path / "model")}, "eval": {"bench": tasks}, "select": "bench/read/bits_per_byte"}
    done = run(tmp_path / "run", layer, SHARDED, {"trainer": {"eval_steps": 2, "save_steps": 2}}, ranks=2)
    export_checkpoint(done / "checkpoints/checkpoint-2", tmp_path / "step-2", merge=False)
    metrics = {key.removeprefix("eval/bench/"): value for key, value in done.latest_metrics(2).items()}
    assert_as_lm_eval(metrics, done.samples("bench", 2), expected_of(lambda: pretrained(tmp_path / "step-2"), tasks))
    assert metrics["picks/acc_ci_low"] < metrics["picks/acc"] < metrics["picks/acc_ci_high"]
    assert "write/letter/exact_match" in metrics
    assert done.manifest()["select"] == {"metric": "eval/bench/read/bits_per_byte", "better": "lower"}


@pytest.mark.parametrize(
    ("change", "select", "message"),
    [
        ({"tasks": ["risky"]}, None, "eval.bench.unsafe_code: risky runs the code"),
        ({"tasks": ["picks"]}, "bench/picks/ac", "select: .*Did you mean 'bench/picks/acc'"),
        pytest.param({"tasks": ["hellaswg"]}, None, "tasks: .*Did you mean 'hellaswag'", marks=pytest.mark.reference),
    ],
)
def test_a_mistake_is_refused_before_the_weights_load(tmp_path, tasks, change, select, message):
    with pytest.raises(GenexpError, match=message):
        run(tmp_path, {"eval": {"bench": tasks | change}, "select": select}, before=forbid_loading)


def test_a_users_own_preset_wins_over_a_later_built_in(tmp_path):
    (tmp_path / "conf/eval").mkdir(parents=True)
    (tmp_path / "conf/eval/mmlu.yaml").write_text("mine: {type: perplexity, data: {rows: [{text: abc}]}}")
    shown = command("--config-dir", "conf", "eval=[mmlu,arc_easy]", "--cfg", "job", cwd=tmp_path)
    assert ("mine:" in shown, "arc_easy:" in shown, "mmlu" in shown) == (True, True, False)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("distilbert/distilgpt2", {"tasks": ["mmlu", "gsm8k"], "num_fewshot": 5, "limit": 2}),
        ("distilbert/distilgpt2", {"tasks": ["arc_easy", "piqa", "lambada_openai", "wikitext"], "limit": 4}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", {"tasks": ["gsm8k"], "num_fewshot": 1, "limit": 2, "chat": True}),
    ],
    ids=["few-shot", "zero-shot", "chat"],
)
def test_public_benchmarks_equal_lm_eval_on_one_process_and_two_ranks(tmp_path, reference_data, model, options):
    config = {"type": "lm_eval", "include_path": str(public_tasks(tmp_path, reference_data)), **options}
    expected = expected_of(lambda: pretrained(model), config)
    for size in (1, 2):
        assert_as_lm_eval(*hosted(size, lambda: pretrained(model), config), expected)


def test_a_metric_of_errors_keeps_its_direction_in_sweeps_and_samples(tmp_path):
    (tmp_path / "errors.py").write_text("def scores(doc, results):\n    return {'wer': 0.25}")
    metric = [{"metric": "wer", "aggregation": "mean", "higher_is_better": False}]
    fields = {"test_split": "test", "doc_to_text": "q", "doc_to_target": "q", "process_results": "PLACEHOLDER"}
    write_task(tmp_path, "spell", {"test": write_rows(tmp_path / "a.jsonl", ROWS[:2])}, metric_list=metric, **fields)
    task = tmp_path / "spell.yaml"
    task.write_text(task.read_text().replace("PLACEHOLDER", "!function errors.scores"))
    config = {"type": "lm_eval", "include_path": str(tmp_path), "tasks": "spell", "generate": {"max_new_tokens": 1}}

    def work():
        job = parse_config({"mode": "eval", "eval": {"b": config}, "select": "b/spell/wer"})
        return direction_of(job), evaluated(causal_model(), config).samples[0]["score"]

    assert on_ranks(1, work) == [("minimize", 0.75)]

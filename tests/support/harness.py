"""lm-eval's own tasks over local files, and what lm-eval itself makes of them."""

import importlib.util
import json
from pathlib import Path

import pytest
import yaml

SUBJECTS = ("anatomy", "global_facts", "management", "us_foreign_policy")


def write_task(folder, name, files, include=None, **config):
    """`include` names one of lm-eval's own YAML files, whose prompts and metrics the task keeps."""
    own = Path(importlib.util.find_spec("lm_eval").origin).with_name("tasks")
    source = {"dataset_path": "json", "dataset_name": None, "tag": []}
    source["dataset_kwargs"] = {"data_files": {split: str(path) for split, path in files.items()}}
    values = {"task": name, **({"include": str(own / include)} if include else {}), **source, **config}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(values))


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_group(folder, name, tasks):
    values = {"group": name, "task": tasks, "aggregate_metric_list": [{"metric": "acc", "weight_by_size": True}]}
    (folder / f"_{name}.yaml").write_text(yaml.safe_dump(values))


def public_tasks(folder, data, new_tokens=12):
    for subject in SUBJECTS:
        files = {split: data / f"mmlu/{subject}_{split}.jsonl" for split in ("dev", "test")}
        write_task(folder, f"mmlu_{subject}", files, f"mmlu/default/mmlu_{subject}.yaml")
    write_group(folder, "mmlu", [f"mmlu_{subject}" for subject in SUBJECTS])
    only = {"training_split": None, "validation_split": None, "test_split": "test"}
    write_task(folder, "arc_easy", {"test": data / "arc_easy/validation.jsonl"}, "arc/arc_easy.yaml", **only)
    write_task(folder, "piqa", {"test": data / "piqa/valid.jsonl"}, "piqa/piqa.yaml", **only)
    lambada = {"test": data / "lambada_openai/lambada_test.jsonl"}
    write_task(folder, "lambada_openai", lambada, "lambada/lambada_openai.yaml")
    text = (data / "wikitext2_raw/wiki.valid.raw").read_text(encoding="utf-8")
    pages = write_rows(folder / "pages.jsonl", [{"page": text[:5000]}, {"page": text[5000:5300]}])
    write_task(folder, "wikitext", {"test": pages}, "wikitext/wikitext.yaml", **only)
    files = {"train": data / "gsm8k/train_1000.jsonl", "test": data / "gsm8k/test.jsonl"}
    options = {"until": ["Question:", "</s>", "<|im_end|>"], "do_sample": False, "max_gen_toks": new_tokens}
    write_task(folder, "gsm8k", files, "gsm8k/gsm8k.yaml", generation_kwargs=options)
    return folder


def by_lm_eval(model, tokenizer, config, batch_size=1):
    """`config` is a genexp evaluator's."""
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    return lm_eval.simple_evaluate(
        HFLM(model, tokenizer=tokenizer, batch_size=batch_size),
        tasks=list(config["tasks"]),
        num_fewshot=config.get("num_fewshot"),
        limit=config.get("limit"),
        apply_chat_template=config.get("chat", False),
        task_manager=TaskManager(include_path=config["include_path"], include_defaults=False),
        bootstrap_iters=0,
    )


def assert_as_lm_eval(metrics, samples, expected):
    """Every metric of every task and group, and each document's prompt, responses and scores."""
    wanted = {
        f"{owner}/{key.partition(',')[2]}/{key.partition(',')[0]}".replace("/none/", "/"): value
        for owner, values in expected["results"].items()
        for key, value in values.items()
        if "," in key and "_stderr" not in key
    }
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)
    ours = {(row["task"], row["doc_id"]): row for row in samples}
    theirs = [(task, each) for task, documents in expected["samples"].items() for each in documents]
    assert ours.keys() == {(task, each["doc_id"]) for task, each in theirs}
    for task, each in theirs:
        row = ours[task, each["doc_id"]]
        assert row["prompt"] == each["arguments"][0][0]
        found = [
            row["responses"][each["filter"]],
            [row["scores"][f"{name},{each['filter']}"] for name in each["metrics"]],
        ]
        wanted = _flat([each["filtered_resps"], [each[name] for name in each["metrics"]]])
        # A log-likelihood near 0 is a difference of logits near 100, whose float32 steps are 1e-5.
        close = [pytest.approx(one, rel=1e-4, abs=1e-4) if isinstance(one, float) else one for one in wanted]
        assert _flat(found) == close, (task, found, wanted)
        if isinstance(written := each["resps"][0][0], str):
            assert row["prediction"] == written


def _flat(value):
    return [leaf for each in value for leaf in _flat(each)] if isinstance(value, list | tuple) else [value]

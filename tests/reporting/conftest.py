"""The run folders that the browser tests open. Each is written once."""

import json
import math
import random
import re
from dataclasses import dataclass

import pytest
import torch
import transformers

from genexp import GenerationEvaluator, Metric, Presentation, Sum
from genexp.app import commands
from tests.support.browser import HOSTILE
from tests.support.harness import write_rows, write_task
from tests.support.judge import mock_judge
from tests.support.models import causal_model, lively
from tests.support.recorded import recorded_run, saved

STEPS = (0, 8, 16)
# As long as banking77's, whose longest has 48 characters.
CLASSES = [f"parcel_not_arrived_after_customs_or_depot_{number}_check" for number in range(77)]
TOPICS = [f"wrong_exchange_rate_for_foreign_withdrawal_{number}" for number in range(10)]
QUESTION = "Which of these holds? " + "It goes on for a while.\n\n" * 12


@dataclass(frozen=True, kw_only=True)
class Replayed(GenerationEvaluator):
    """A user's evaluator that declares the view of transcripts, and takes them from its data."""

    reduce = {"points": Sum()}
    metrics = {"solved": Metric(mean_of="points")}
    presentation = Presentation(view="transcript")

    def score(self, example, prediction):
        columns = example.row["columns"]
        return {"points": columns.get("right", 0), "failed": int("error" in columns), **columns}


def sums(step):
    """Four samples a row. Row 0's first sample is right at every step, and the others come right with time."""
    answers = {0: ["= 7", "= 1", "= 2", "= 3"], 8: ["= 7", "= 7", "no idea", "= 7"], 16: ["= 7"] * 4}
    rows = [
        {"prompt": "3 + 4?", "prediction": answers[step], "references": ["7"]},
        {
            "prompt": "1 + 1?",
            "prediction": ["<think>Carry the one.</think>= 3", "= 3", "= 4", "= 5"],
            "references": ["2"],
        },
    ]
    return saved("exact_match", rows, extract=r"= (\d+)", generate={"do_sample": True, "num_return_sequences": 4})


def questions(step):
    shares = [0.2, 0.7, 0.1] if step == 0 else [0.6, 0.3, 0.1]
    choices = ["Canberra", "Sydney", "Wagga Wagga"]
    rows = [
        {
            "prompt": "Australia's capital?",
            "choices": choices,
            "label": 0,
            "loglikelihoods": [math.log(share) - 5 for share in shares],
        },
        {"prompt": "Pick one.", "choices": ["same", "same", HOSTILE], "label": 0, "loglikelihoods": [-3.0, -2.0, -9.0]},
    ]
    return saved("multiple_choice", rows)


def captions(step):
    """At step 16 five of six are below the mean, though all six have improved. At step 8 the first is worse."""
    counts = {0: [2, 1, 1, 1, 1, 1], 8: [1, 1, 1, 1, 1, 1], 16: [3, 3, 3, 3, 3, 8]}[step]
    words = "a red bus waits by the old station".split()
    return saved(
        "text_overlap", [{"prediction": " ".join(words[:count]), "references": [" ".join(words)]} for count in counts]
    )


def calls(step):
    def call(city):
        return {"type": "function", "function": {"name": "weather", "arguments": {"city": city}}}

    messages = [
        {"role": "user", "content": "Is it wet in Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call("Oslo")]},
    ]
    return saved("tool_calls", [{"messages": messages, "prediction": [call("Oslo" if step else "Bergen")]}])


def episodes(step):
    transcript = [
        {"role": "user", "content": "When does order 17 arrive?"},
        {
            "role": "assistant",
            "content": "",
            "reasoning": "The order book will know.",
            "tool_calls": [{"name": "look_up", "arguments": {"order": 17 if step else 71}}],
        },
        {"role": "tool", "name": "look_up", "content": "Thursday, by van"}
        if step
        else {"role": "tool", "name": "look_up", "content": "", "error": HOSTILE},
        {"role": "assistant", "content": "Soon."},
    ]
    rows = [
        {
            "prediction": "Soon.",
            "columns": {"transcript": transcript, "right": int(step > 0), "reason": "It looked the order up."},
        },
        {"prediction": "", "columns": {"transcript": transcript[:1], "error": "The tool timed out."}},
    ]
    rows = [row | {"prompt": "When does order 17 arrive?", "references": ["Thursday"]} for row in rows]
    return {"_target_": f"{__name__}.Replayed", "data": {"rows": rows}}


def judges_reply(request):
    """Of two answers it prefers the one that thanks, and otherwise the first. It gives a single answer 1 of 5."""
    pair = re.findall(r"<answer-[AB]-\w+>\n(.*?)\n</answer", request, re.DOTALL)
    if not pair:
        return json.dumps({"reason": "It is curt.", "score": 1})
    thanks_a, thanks_b = ("Thank" in answer for answer in pair)
    winner = "B" if thanks_b and not thanks_a else "A"
    return json.dumps({"reason": f"{winner} is warmer.", "winner": winner})


def judged(url, folder):
    """Return a judge that compares with another run, and one that grades."""

    def rows(*texts):
        return [{"prompt": f"Close meeting {number}.", "prediction": text} for number, text in enumerate(texts)]

    against = write_rows(folder / "other.jsonl", rows("Cheers.", "Thank you.", f"Thank you. {HOSTILE}"))
    data = {"rows": rows("Thank you all.", "Thanks, team.", "Bye."), "prompt": "prompt"}
    judge = {"type": "judge", "base_url": url, "model": "judge", "data": data, "bootstrap": 50}
    return {"duels": judge | {"against": str(against)}, "manners": judge | {"rubric": "Is it kind? {{ prediction }}"}}


def answers(step):
    """Of 90 rows, 60 are fixed between steps 0 and 16, and rows 88 and 89 break. Row 1 has a long answer."""
    rows = []
    for index in range(90):
        is_right = index < 60 * step / 16 or (index >= 88 and step == 0)
        text = "yes" if is_right else "no" + "\nand so on" * 200 * (index in (61, 62))
        rows.append(
            {"prompt": f"Question {index}", "prediction": text, "references": ["yes"], "topic": TOPICS[index % 10]}
        )
    return saved("exact_match", rows, group_by="topic")


def intents(step):
    """At the last step, 140 pairs are confused."""
    shifts = [0] * 77 + [1] * 77 + [2 if step == 16 else 0] * 63
    rows = [
        {"label": CLASSES[index % 77], "prediction": CLASSES[(index + shift) % 77], "topic": TOPICS[index % 2]}
        for index, shift in enumerate(shifts)
    ]
    return saved("classification", rows, group_by="topic", bootstrap=20)


@pytest.fixture(scope="session")
def every_kind(tmp_path_factory):
    """A run with an evaluator for each kind of row, and with what TRL logs for DPO."""
    kinds = (answers, sums, questions, captions, calls, episodes, intents)
    logs = {
        step: {
            "loss": 2 / step,
            "learning_rate": 0.00135,
            "rewards/margins": step / 10,
            "rewards/accuracies": step / 20,
        }
        for step in range(1, 17)
    }
    overrides = [f"eval.set_{number}.data.path=/data/projects/a_long_name/file_{number}.jsonl" for number in range(12)]
    folder = tmp_path_factory.mktemp("runs")
    with mock_judge(judges_reply) as server:
        judges = judged(server.url, folder)
        evaluators_at = {step: {kind.__name__: kind(step) for kind in kinds} | judges for step in STEPS}
        return recorded_run(
            folder / "every-kind", evaluators_at, logs=logs, select="answers/exact_match", overrides=overrides
        )


@pytest.fixture(scope="session")
def sweep(tmp_path_factory):
    """Job 0 is the best, job 1 has a warning, job 2 was pruned, and job 3 failed with a NaN loss."""
    folder = tmp_path_factory.mktemp("sweep")
    endings = [
        {},
        {},
        {"status": "pruned", "pruned": {"step": 8, "reason": "Job 0 was ahead."}},
        {"status": "failed", "error": "The loss is NaN at step 8.\nTry a lower learning rate."},
    ]
    names = [f"customer_support_held_out_{name}" for name in ("english", "german", "japanese", "adversarial")]
    for number, ending in enumerate(endings):
        steps = STEPS[:2] if ending else STEPS
        evaluators_at = {}
        for step in steps:
            rows = [
                {
                    "prediction": "yes" if index < step - 3 * number else "no",
                    "references": ["yes"],
                    "truncated": int(number == 1),
                }
                for index in range(20)
            ]
            evaluators_at[step] = dict.fromkeys(names, saved("exact_match", rows))
        overrides = [
            f"trainer.learning_rate={(number + 1) / 1e4}",
            f"trainer.gradient_accumulation_steps={number + 1}",
            f"model.name=HuggingFaceTB/SmolLM2-{135 * (number + 1)}M-Instruct",
        ]
        logs = {
            step: {"loss": math.nan if (number, step) == (3, 8) else (2 + number) / step}
            for step in range(1, steps[-1] + 1)
        }
        select = f"{names[0]}/exact_match"
        recorded_run(
            folder / str(number), evaluators_at, logs=logs, select=select, overrides=overrides, sweep="s", **ending
        )
    commands.run(["report", str(folder)])
    return folder


@pytest.fixture(scope="session")
def benchmark_run(tmp_path_factory):
    """A tiny model on an lm-eval task with random shots, and on perplexity. Step 0's logits are far too sure."""
    folder = tmp_path_factory.mktemp("benchmark")
    rows = [
        {"q": f"{number}: {QUESTION}", "options": ["alpha", "beta", "gamma"], "gold": number % 3} for number in range(6)
    ]
    files = {"train": write_rows(folder / "a.jsonl", rows[:4]), "test": write_rows(folder / "b.jsonl", rows[4:])}
    task = {
        "output_type": "multiple_choice",
        "doc_to_text": "Q{{q}}A:",
        "doc_to_choice": "options",
        "doc_to_target": "gold",
    }
    write_task(folder, "pick", files, test_split="test", fewshot_split="train", **task)
    evaluators = {
        "bench": {"type": "lm_eval", "include_path": str(folder), "tasks": ["pick"], "num_fewshot": 2, "bootstrap": 0},
        "text": {
            "type": "perplexity",
            "data": {"rows": [{"text": "some words"}, {"text": "and more"}]},
            "bootstrap": 0,
        },
    }
    models = {step: causal_model(n_positions=1280) for step in STEPS}
    with torch.no_grad():
        for model, factor in zip(models.values(), (3, 0.2, 0.1), strict=True):
            model.transformer.ln_f.weight *= factor
    return recorded_run(folder / "run", dict.fromkeys(STEPS, evaluators), models=models)


@pytest.fixture(scope="session")
def classifier():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=257, id2label=dict(enumerate(CLASSES)), **sizes)
    return lively(transformers.BertForSequenceClassification(config)).eval()


@pytest.fixture(scope="session")
def classifier_run(tmp_path_factory, classifier):
    """A run that only evaluated."""
    labels = random.Random(0).sample(CLASSES, 6)
    rows = [{"text": f"Where is parcel {number}?", "label": label} for number, label in enumerate(labels)]
    evaluators = {"intents": saved("classification", rows)}
    return recorded_run(tmp_path_factory.mktemp("classifier"), {0: evaluators}, models={0: classifier})

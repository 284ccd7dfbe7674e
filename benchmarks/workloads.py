"""What is timed, against whom, and what it means for their answers to agree."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import contenders
from tests.support.harness import public_tasks

Samples = list[dict[str, Any]]

SMALL, LARGE, VISION = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolVLM-256M-Instruct"


class Workload(NamedTuple):
    evaluator: dict[str, Any]
    peer: contenders.Peer
    first_batch_size: int
    """The peer's best batch size as docs/performance.md records it. The search for the best one starts here."""
    agreement: Callable[[Samples, Any], float] | None
    """The share of genexp's answers that equal the peer's. It is None for sampling, where the random numbers differ."""
    target: float | None
    """The speed-up to aim for. Without one, the comparison runs for one round, at the first batch size."""
    sharded: bool = False
    model: str = LARGE


def workloads(data: Path, scale: float, scratch: Path) -> dict[str, Workload]:
    def rows(file: str, count: int, **fields: Any) -> dict[str, Any]:
        # An even count, because ranks that call `generate` in step need equal numbers of batches.
        return {"path": str(data / file), "limit": 2 * math.ceil(count * scale / 2), **fields}

    question = "Question: {{question}}\nAnswer:"
    shots = {"n": 3, "path": str(data / "gsm8k/train_1000.jsonl")}
    gsm8k = {
        "type": "exact_match",
        "data": rows("gsm8k/test.jsonl", 16, prompt=question, target="answer", fewshot=shots),
        "generate": {"max_new_tokens": 32, "stop": ["\n\n", "Question:"]},
    }
    nq_open = {
        "type": "exact_match",
        "data": rows("nq_open/dev.jsonl", 48, prompt=question, target="answer"),
        "generate": {"max_new_tokens": 16, "stop": ["\n", "."]},
    }
    lines = {"type": "perplexity", "data": rows("wikitext2_raw/wiki.test.raw", 16)}
    text = (data / "wikitext2_raw/wiki.valid.raw").read_text(encoding="utf-8")
    documents = [{"text": text[start : start + 9000]} for start in range(0, 9000 * math.ceil(scale), 9000)]
    long_documents = {"type": "perplexity", "data": {"rows": documents}, "window": 1024}
    choices = {"prompt": "Question: {{goal}}\nAnswer:", "choices": ["sol1", "sol2"]}
    piqa = {"type": "multiple_choice", "data": rows("piqa/valid.jsonl", 24, **choices)}
    captions = {
        "type": "captioning",
        "data": rows("coco_images/captions_val.json", 4, chat=True, instruction="Describe the image in a few words."),
        "generate": {"max_new_tokens": 20},
    }

    def of_gsm8k(count: int, **generate: Any) -> dict[str, Any]:
        return gsm8k | {"data": gsm8k["data"] | {"limit": 2 * math.ceil(count * scale / 2)}, "generate": generate}

    def hosted(task: str, count: int) -> dict[str, Any]:
        tasks = {"tasks": [task], "include_path": str(public_tasks(scratch, data, new_tokens=32))}
        return {"type": "lm_eval", **tasks, "num_fewshot": 5, "limit": math.ceil(count * scale)}

    samples = of_gsm8k(4, max_new_tokens=32, do_sample=True, top_k=50, num_return_sequences=8)
    on_ranks = of_gsm8k(64, **gsm8k["generate"])
    agent = {
        "type": "inspect",
        "task": f"{Path(__file__).with_name('agent_task.py')}@three_turns",
        "task_args": {"file": str(data / "gsm8k/test.jsonl"), "max_tokens": 16},
        "limit": math.ceil(16 * scale),
        "generate": {},
    }
    return {
        "mmlu": Workload(hosted("mmlu", 12), contenders.lm_eval, 1, _same_hosted_likelihoods, 7),
        "hosted_gsm8k": Workload(hosted("gsm8k", 4), contenders.lm_eval, 4, same_texts, 1),
        "samples": Workload(samples, contenders.generate, 4, None, 5),
        "fewshot_fsdp": Workload(on_ranks, contenders.synced_generate, 32, same_texts, 4, sharded=True, model=SMALL),
        "fewshot": Workload(gsm8k, contenders.lm_eval, 16, same_texts, 2),
        "continuous": Workload(of_gsm8k(8, max_new_tokens=16), contenders.generate_batch, 1024, same_texts, None),
        "zeroshot": Workload(nq_open, contenders.lm_eval, 48, same_texts, 2),
        "lines": Workload(lines, contenders.trainer_evaluate, 1, _same_mean_of_batches, 2.5),
        "lines_default": Workload(lines, contenders.trainer_evaluate, 8, _same_mean_of_batches, None),
        "documents": Workload(long_documents, contenders.lm_eval, 1, _same_nll, 1.3),
        "choices": Workload(piqa, contenders.lm_eval, 8, _same_likelihoods, 1.5),
        "captions": Workload(captions, contenders.caption_loop, 4, same_texts, 1, model=VISION),
        "agent": Workload(agent, contenders.inspect_hf, 16, _same_turns, 3, model=f"{LARGE}-Instruct"),
    }


def same_texts(samples: Samples, texts: list[str]) -> float:
    return sum(row["prediction"] == text for row, text in zip(samples, texts, strict=True)) / len(texts)


def _same_turns(samples: Samples, turns: list[list[str]]) -> float:
    ours = [[turn["content"] for turn in row["transcript"] if turn["role"] == "assistant"] for row in samples]
    return sum(a == b for a, b in zip(ours, turns, strict=True)) / len(turns)


def _close(ours: list[float], theirs: list[float]) -> float:
    pairs = zip(ours, theirs, strict=True)
    return sum(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-4) for a, b in pairs) / len(theirs)


def _same_nll(samples: Samples, likelihoods: list[float]) -> float:
    return _close([-row["nll"] for row in samples], likelihoods)


def _same_likelihoods(samples: Samples, likelihoods: list[float]) -> float:
    return _close([likelihood for row in samples for likelihood in row["loglikelihoods"]], likelihoods)


def _same_hosted_likelihoods(samples: Samples, likelihoods: list[float]) -> float:
    return _close([likelihood for row in samples for likelihood, _ in row["responses"]["none"]], likelihoods)


def _same_mean_of_batches(samples: Samples, answer: tuple[float, int]) -> float:
    """Trainer reports a mean of batch means, which can be rebuilt from genexp's rows."""
    loss, size = answer
    batches = [samples[start : start + size] for start in range(0, len(samples), size)]
    total = sum(len(rows) * sum(row["nll"] for row in rows) / sum(row["tokens"] for row in rows) for rows in batches)
    return _close([total / len(samples)], [loss])

"""`make gpu-check`: the CUDA tests, then bfloat16 generation, FSDP and training, in eight minutes with no network.

A step that fails or runs out of time is recorded, and the others still run.
"""

import argparse
import functools
import importlib.util
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_SECONDS, _SECONDS_FOR_TESTS = 450, 180
_TEST_FILES = ("tests/app/test_cuda.py", "tests/app/test_watchdog.py", "tests/training/test_packed_batch.py")
_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


class Check:
    def __init__(self, output: Path) -> None:
        self._output, self._deadline = output, time.monotonic() + _SECONDS
        self.results: dict[str, Any] = {"failed": []}

    def step(self, name: str, work: Callable[[float], Any], max_seconds: float = _SECONDS) -> Any:
        """Run `work` with the seconds that it may take, and record its result or error. Return None if it failed."""
        try:
            left = self._deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError("no time was left")
            self.results[name] = result = work(min(max_seconds, left))
        except Exception as error:
            self.results[name], result = {"error": str(error)[-3000:]}, None
            self.results["failed"].append(name)
        print(f"{name}: {json.dumps(self.results[name])}", flush=True)
        self._output.write_text(json.dumps(self.results, indent=2) + "\n")
        return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses, at a tiny size")
    parser.add_argument(
        "--tiny", action="store_true", help="use the rehearsal's size on a GPU, as a simulated one needs"
    )
    parser.add_argument("--no-tests", action="store_true", help="leave out the CUDA tests")
    parser.add_argument("--output", type=Path, default=Path("outputs/gpu-check.json"))
    options = parser.parse_args()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    check = Check(options.output)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(HF_HUB_OFFLINE="1", GENEXP_CACHE=folder, GENEXP_TEST_DEVICE=options.device)
        if options.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if check.step("machine", lambda _: _machine(options.device)):
            if not options.no_tests:
                check.step("tests", _tests, _SECONDS_FOR_TESTS)
            _benchmarks(check, f"{folder}/model", options.tiny or options.device == "cpu")
    print(f"Results: {options.output}")
    sys.exit(f"Failed: {', '.join(check.results['failed'])}" if check.results["failed"] else 0)


def _machine(device: str) -> dict[str, Any]:
    import torch
    import transformers

    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU. Check the driver, or rehearse with DEVICE=cpu.")
    name = torch.cuda.get_device_name() if device == "cuda" else "cpu"
    return {"device": name, "torch": torch.__version__, "transformers": transformers.__version__}


def _tests(seconds: float) -> str:
    command = [sys.executable, "-m", "pytest", "--quiet", "--tb=short", "-m", "cuda", *_TEST_FILES]
    done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return done.stdout.splitlines()[-1]


def _benchmarks(check: Check, model: str, tiny: bool) -> None:
    from benchmarks import chat_training, contenders, large_model
    from benchmarks.measuring import DEVICE, measure
    from benchmarks.workloads import same_texts
    from tests.support.ranks import on_ranks

    shape, prompts, new_tokens, steps = (_TINY, 16, 8, 2) if tiny else (large_model.ONE_BILLION, 1000, 256, 20)
    check.step(
        "model",
        lambda left: on_ranks(1, large_model.save_random_model, model, shape, device=DEVICE, timeout=left) and shape,
    )
    generator, answers = random.Random(0), {}
    rows = [{"prompt": _words(generator), "answer": _words(generator)} for _ in range(prompts)]
    data = {"rows": rows, "prompt": "prompt", "target": "answer"}
    few_rows = data | {"rows": rows[:256]}
    for weights in ("gathered", "sharded"):
        check.step(f"FSDP, {weights}", functools.partial(_on_two_gpus, model, few_rows, new_tokens // 4, weights))
    # Everything else uses one GPU. Trainer would otherwise spread a batch over all of them.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    check.step("long answers", functools.partial(_long_answers, model, few_rows, shape["vocab_size"], new_tokens))

    def timed(name: str, contender: Callable[..., Any], *arguments: Any) -> float:
        def work(seconds: float) -> dict[str, float]:
            measurement = measure(functools.partial(contender, *arguments), timeout=seconds)
            answers[name] = measurement.answers
            return {"seconds": measurement.seconds, "peak_gb": measurement.peak_bytes / 1e9}

        return (check.step(name, work) or {"seconds": math.nan})["seconds"]

    def compare(name: str, ours: float, theirs: float, **more: Callable[[], Any]) -> None:
        check.step(name, lambda _: {"speed": theirs / ours} | {key: compute() for key, compute in more.items()})

    evaluator = {"type": "exact_match", "data": data, "generate": {"max_new_tokens": new_tokens}}
    job = contenders.Job(model, evaluator, dtype="bfloat16")
    ours = timed("generation, genexp", contenders.genexp, job)
    check.step("generation, path", lambda _: answers["generation, genexp"].path)
    sizes = {f"generation, generate ({size})": size for size in (prompts // 4, prompts // 2, prompts)}
    peers = {name: timed(name, contenders.generate, job, size) for name, size in sizes.items()}
    with suppress(ValueError):  # every size failed, which is recorded
        best = min(answers.keys() & peers.keys(), key=peers.__getitem__)
        compare(
            "against generate",
            ours,
            peers[best],
            equal=lambda: same_texts(answers["generation, genexp"].samples, answers[best]),
        )

    values = chat_training.settings(model, data, steps, 8, precision="bf16")
    genexp_seconds, trainer_seconds = (
        timed(f"training, {contender.__name__}", contender, values)
        for contender in (chat_training.genexp, chat_training.trainer)
    )
    compare(
        "against Trainer",
        genexp_seconds,
        trainer_seconds,
        last_losses=lambda: [answers[f"training, {name}"][-1] for name in ("genexp", "trainer")],
    )
    if importlib.util.find_spec("vllm") and not tiny:
        compare("against vLLM", ours, timed("generation, vLLM", contenders.vllm, job, 0))


def _on_two_gpus(model: str, data: dict[str, Any], new_tokens: int, weights: str, seconds: float) -> dict[str, Any]:
    """Time generation under FSDP, with `weights` as `fsdp.eval_weights`."""
    from benchmarks import contenders
    from benchmarks.measuring import FSDP_RANKS, measure

    if FSDP_RANKS < 2:
        return {"skipped": "this needs two GPUs"}
    evaluator = {"type": "exact_match", "data": data, "generate": {"max_new_tokens": new_tokens}}
    job = contenders.Job(model, evaluator, sharded=True, dtype="bfloat16")
    return _summary(measure(functools.partial(contenders.genexp, job, weights), sharded=True, timeout=seconds))


def _long_answers(
    model: str, data: dict[str, Any], vocabulary: int, mean_tokens: int, seconds: float
) -> dict[str, Any]:
    """Time sampled answers whose lengths have a long tail, under a cap far above their mean."""
    from benchmarks import contenders
    from benchmarks.measuring import measure

    # At a high temperature any token is as likely as another. So if one in `mean_tokens` ends an answer, the lengths
    # are geometric with that mean.
    variant = Path(f"{model}-with-many-ends")
    variant.mkdir()
    for path in Path(model).iterdir():
        if path.name != "generation_config.json":
            (variant / path.name).symlink_to(path)
    (variant / "generation_config.json").write_text(
        json.dumps({"eos_token_id": list(range(vocabulary // mean_tokens))})
    )
    generate = {"max_new_tokens": 6 * mean_tokens, "do_sample": True, "temperature": 100.0}
    job = contenders.Job(str(variant), {"type": "exact_match", "data": data, "generate": generate}, dtype="bfloat16")
    summary = _summary(measure(functools.partial(contenders.genexp, job), timeout=seconds))
    if summary["longest"] < 2 * summary["median"]:
        raise RuntimeError(f"the answers should differ widely in length: {summary}")
    return summary


def _summary(measurement: Any) -> dict[str, Any]:
    """Return the speed and the answers' lengths in tokens, which are the random model's words."""
    lengths = [len(sample["prediction"].split()) for sample in measurement.answers.samples]
    return {
        "seconds": measurement.seconds,
        "tokens_per_second": sum(lengths) / measurement.seconds,
        "median": statistics.median(lengths),
        "longest": max(lengths),
        "peak_gb": measurement.peak_bytes / 1e9,
        "path": measurement.answers.path,
    }


def _words(generator: random.Random) -> str:
    return " ".join(f"t{generator.randrange(500)}" for _ in range(generator.randint(16, 256)))


if __name__ == "__main__":
    main()

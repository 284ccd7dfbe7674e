"""genexp and its peers. Each loads the same weights and examples, warms up on two rows, and returns a pass to time."""

import logging.handlers
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import peft
import torch
import transformers
from PIL import Image
from torch.distributed.fsdp import register_fsdp_forward_method

from benchmarks.measuring import DEVICE, Pass
from genexp.backends.local import LocalBackend
from genexp.codecs.codec import pad
from genexp.codecs.kinds import codec_for
from genexp.core import ranks
from genexp.core.requests import IGNORED_LABEL
from genexp.data.example import Example
from genexp.evaluation.base import GenerationEvaluator, encoded_parts
from genexp.evaluation.registry import build_evaluators
from genexp.evaluation.session import Session
from genexp.evaluation.task import Task
from genexp.evaluation.task_setup import make_tasks
from tests.support.models import sharded


class Job(NamedTuple):
    model: str
    evaluator: dict[str, Any]
    sharded: bool = False
    dtype: str = "float32"
    lora: bool = False
    reproducible: bool = False
    without_onednn: bool = False


class Outcome(NamedTuple):
    samples: list[dict[str, Any]]
    flops: float
    """In linear layers. The packed paths run no padding, so all of these are useful."""
    path: str


def genexp(job: Job, weights: Any = "auto") -> Pass:
    """Return a pass that evaluates with genexp, and counts the FLOPs of its matrix products."""
    if job.without_onednn:
        os.environ["GENEXP_ONEDNN"] = "0"  # Every measurement has a process of its own.
    model, processor, task = _load(job)
    backend = LocalBackend(model, codec_for(model, processor), weights, reproducible=job.reproducible)
    flops = [0]
    generates = "generate" in job.evaluator or "gsm8k" in job.evaluator.get("tasks", ())
    logging.disable(logging.NOTSET)
    fallbacks = logging.handlers.BufferingHandler(1000)
    logging.getLogger("genexp.backends").addHandler(fallbacks)
    _warm_up(task, backend)

    def count_flops(layer: Any, inputs: Any) -> None:
        flops[0] += 2 * layer.weight.numel() * inputs[0].shape[:-1].numel()

    head = model.get_output_embeddings()
    if DEVICE == "cpu" and not job.lora:  # A hook would keep LoRA unmerged.
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | transformers.Conv1D) and (layer is not head or generates):
                layer.register_forward_pre_hook(count_flops)
    if not generates:  # a hook on the head would turn tiled scoring off
        labels = [part.labels for unit in task.predictor.units for part in encoded_parts(unit.request)]
        if ranks.rank() == 0:
            flops[0] += 2 * head.weight.numel() * sum(int((row != IGNORED_LABEL).sum()) for row in labels)

    def work() -> Outcome:
        result = Session([task], backend).evaluate(0).results[task.name]
        path = ". ".join([result.path, *{record.getMessage() for record in fallbacks.buffer}])
        return Outcome(result.samples, sum(ranks.all_gather(flops[0])), path)

    return work


def _warm_up(task: Task, backend: LocalBackend) -> None:
    evaluator, requests = task.evaluator, [unit.request for unit in task.predictor.units[:2]]
    if isinstance(evaluator, GenerationEvaluator):
        evaluator = replace(evaluator, generate=replace(evaluator.generate, max_new_tokens=2))
    with backend.serve("warm-up", "auto", lambda _: None) as model:
        evaluator.predict(model, requests)


def generate(job: Job, batch_size: int) -> Pass:
    """A plain loop over left-padded batches, sorted by length."""
    model, tokenizer, task = _load(job)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    options = task.evaluator.generate
    sampling = {"do_sample": options.do_sample, "num_return_sequences": options.num_return_sequences}
    sampling |= {"top_k": options.top_k} if options.do_sample else {}

    def run(examples: Sequence[Example], new_tokens: int) -> list[str]:
        texts = {}
        for batch in _in_batches(sorted(examples, key=lambda example: len(example.prompt)), batch_size):
            inputs = tokenizer([example.prompt for example in batch], padding=True, return_tensors="pt").to(DEVICE)
            output = model.generate(**inputs, max_new_tokens=new_tokens, **sampling)
            written = tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
            texts |= zip((example.index for example in batch), written[:: options.num_return_sequences], strict=True)
        return [texts[index] for index in sorted(texts)]

    run([replace(task.examples[0], prompt="A short one")], 2)
    return lambda: run(task.examples, options.max_new_tokens)


def inspect_hf(job: Job, batch_size: int) -> Pass:
    """Inspect's `eval` with its own Hugging Face provider. The answers are each sample's turns."""
    import inspect_ai
    from inspect_ai.model import get_model

    scratch = tempfile.TemporaryDirectory()
    os.environ["XDG_DATA_HOME"] = scratch.name  # Inspect keeps its traces there.
    transformers.logging.disable_progress_bar()
    model = get_model(f"hf/{job.model}", do_sample=False, dtype=job.dtype, device=DEVICE)
    quiet = {"display": "none", "ctl_server": False, "log_realtime": False}

    def run(limit: int, **options: Any) -> list[list[str]]:
        task, arguments = job.evaluator["task"], job.evaluator["task_args"]
        (log,) = inspect_ai.eval(
            task, model, task_args=arguments, limit=limit, log_dir=scratch.name, **quiet, **options
        )
        return [[turn.text for turn in sample.messages if turn.role == "assistant"] for sample in log.samples]

    run(1, max_tokens=2, max_connections=1)
    return lambda: run(job.evaluator["limit"], max_connections=batch_size)


def vllm(job: Job, _: int) -> Pass:
    import vllm

    engine, rows = vllm.LLM(job.model, dtype=job.dtype), job.evaluator["data"]["rows"]

    def run(prompts: list[str], new_tokens: int) -> list[str]:
        options = vllm.SamplingParams(temperature=0, max_tokens=new_tokens)
        return [output.outputs[0].text for output in engine.generate(prompts, options, use_tqdm=False)]

    run(["t1 t2"], 2)
    return lambda: run([row["prompt"] for row in rows], job.evaluator["generate"]["max_new_tokens"])


def synced_generate(job: Job, batch_size: int) -> Pass:
    """The usual recipe: every rank takes its share of the prompts, and calls `generate` on the sharded model."""
    model, tokenizer, task = _load(job)
    register_fsdp_forward_method(model, "generate")
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    options = task.evaluator.generate
    stops = transformers.StoppingCriteriaList([transformers.StopStringCriteria(tokenizer, options.stop_strings)])

    def run(examples: Sequence[Example], new_tokens: int) -> list[str]:
        texts = []
        for batch in _in_batches(examples[ranks.rank() :: ranks.world_size()], batch_size):
            inputs = tokenizer([example.prompt for example in batch], padding=True, return_tensors="pt").to(DEVICE)
            output = model.generate(
                **inputs, max_new_tokens=new_tokens, do_sample=False, stopping_criteria=stops, synced_gpus=True
            )
            texts += tokenizer.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return [options.cut_at_stop(text) for row in zip(*ranks.all_gather(texts), strict=True) for text in row]

    run(task.examples[:2], 2)
    return lambda: run(task.examples, options.max_new_tokens)


def generate_batch(job: Job, batch_tokens: int) -> Pass:
    """transformers' own continuous batching. It has no stop strings."""
    model, tokenizer, task = _load(job)
    prompts = [unit.request.ids.tolist() for unit in task.predictor.units]
    sizes = {"num_blocks": 8 * len(prompts), "max_batch_tokens": batch_tokens} if DEVICE == "cpu" else {}

    def run(prompts: list[list[int]], new_tokens: int) -> list[str]:
        options = transformers.GenerationConfig(max_new_tokens=new_tokens, eos_token_id=tokenizer.eos_token_id)
        batching = transformers.ContinuousBatchingConfig(**sizes)
        outputs = model.generate_batch(
            prompts, generation_config=options, continuous_batching_config=batching, progress_bar=False
        )
        return [tokenizer.decode(output.generated_tokens, skip_special_tokens=True) for output in outputs.values()]

    run([prompt[:20] for prompt in prompts[:2]], 2)
    return lambda: run(prompts, task.evaluator.generate.max_new_tokens)


def lm_eval(job: Job, batch_size: int) -> Pass:
    """lm-eval's model class alone, without the time that it takes to build tasks and metrics."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model, tokenizer, task = _load(job)
    peer = HFLM(model, tokenizer=tokenizer, batch_size=batch_size, max_length=job.evaluator.get("window"))

    def run(examples: Sequence[Example], warm_up: bool = False) -> list[Any]:
        def ask(method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
            return getattr(peer, method)([Instance(method, {}, args, 0) for args in arguments], disable_tqdm=True)

        if job.evaluator["type"] == "lm_eval":
            instances = [
                instance for example in examples[: 1 if warm_up else None] for instance in example.context.instances
            ]
            answers = ask(instances[0].request_type, [instance.args for instance in instances])
            return [answer if isinstance(answer, str) else answer[0] for answer in answers]
        if job.evaluator["type"] == "perplexity":
            return ask("loglikelihood_rolling", [(example.text[: 200 if warm_up else None],) for example in examples])
        if job.evaluator["type"] == "multiple_choice":
            pairs = [(example.prompt, f" {choice}") for example in examples for choice in example.choices]
            return [likelihood for likelihood, _ in ask("loglikelihood", pairs)]
        generate = task.evaluator.generate
        options = {"until": list(generate.stop_strings), "max_gen_toks": 2 if warm_up else generate.max_new_tokens}
        return ask("generate_until", [(example.prompt, options | {"do_sample": False}) for example in examples])

    run(task.examples[:2], warm_up=True)
    return lambda: run(task.examples)


def trainer_evaluate(job: Job, batch_size: int) -> Pass:
    """Trainer at its leanest: tokenised beforehand, padded per batch, and keeping only the loss."""
    model, _, task = _load(job)
    rows = [unit.request.ids for unit in task.predictor.units]

    def collate(batch: list[Any]) -> dict[str, torch.Tensor]:
        ids = pad(batch, IGNORED_LABEL)
        labels = ids.index_fill(1, torch.tensor([0]), IGNORED_LABEL)  # or Trainer would count the first token too
        return {"input_ids": ids.clamp(min=0), "attention_mask": ids != IGNORED_LABEL, "labels": labels}

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_eval_batch_size=batch_size,
            prediction_loss_only=True,
            use_cpu=DEVICE == "cpu",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, collate)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.evaluate(rows[:2])
    return lambda: (trainer.evaluate(rows)["eval_loss"], batch_size)


def caption_loop(job: Job, batch_size: int) -> Pass:
    model, processor, task = _load(job)
    processor.tokenizer.padding_side = "left"
    content = [{"type": "image"}, {"type": "text", "text": job.evaluator["data"]["instruction"]}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def run(examples: Sequence[Example], new_tokens: int) -> list[str]:
        texts = []
        for batch in _in_batches(examples, batch_size):
            images = [[Image.open(example.image).convert("RGB")] for example in batch]
            inputs = processor(text=[prompt] * len(batch), images=images, padding=True, return_tensors="pt").to(DEVICE)
            output = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
            texts += processor.batch_decode(output[:, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        # The space after "Assistant:" belongs to the chat template, and genexp leaves it out of the answer.
        return [text.removeprefix(" ") for text in texts]

    run(task.examples[:2], 2)
    return lambda: run(task.examples, task.evaluator.generate.max_new_tokens)


Peer = Callable[[Job, int], Pass]


def _load(job: Job) -> tuple[Any, Any, Task]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if job.evaluator["type"] == "captioning":
        model = transformers.AutoModelForImageTextToText.from_pretrained(job.model, dtype="float32")
        processor = transformers.AutoProcessor.from_pretrained(job.model, do_image_splitting=False)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype)
        processor = transformers.AutoTokenizer.from_pretrained(job.model)
    if job.lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    model = sharded(model.to(DEVICE)) if job.sharded else model.to(DEVICE)
    return model, processor, make_tasks(build_evaluators({"timed": job.evaluator}), codec_for(model, processor))[0]


def _in_batches(examples: Sequence[Example], size: int) -> list[Sequence[Example]]:
    return [examples[start : start + size] for start in range(0, len(examples), size)]

"""Counts on simulated 80 GB cards: `python -m tests.simulated_cuda.example [decoding] [training] [sharding]`."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests import simulated_cuda

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
LLAMA_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


def byte_tokenizer():
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def decoding(rows=128, answer_tokens=16):
    """How many steps it takes to write the same short answers, under ever larger limits."""
    device = simulated_cuda.install(memory_gb=80, dry=True)
    import genexp

    with torch.device("cuda"):
        config = transformers.Qwen3Config(**QWEN3_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    passes = []
    model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    data = {"rows": [{"q": f"{n:03} " + "word " * 20, "a": "x"} for n in range(rows)], "prompt": "q", "target": "a"}
    for limit in (32, 1024, 4096, 32768):
        device.reset()
        passes.clear()
        # A dry model always writes token 0, which is "!".
        generate = {"max_new_tokens": limit, "stop": ["!" * answer_tokens]}
        genexp.evaluate(model, byte_tokenizer(), {"x": {"type": "exact_match", "data": data, "generate": generate}})
        print(f"max_new_tokens={limit}: {len(passes) + device.graph_replays} passes and replays. {device}", flush=True)


class Report(transformers.TrainerCallback):
    """Runs inside the job, and prints what its last step cost."""

    def on_step_begin(self, args, state, control, **_):
        simulated_cuda.installed().reset()

    def on_step_end(self, args, state, control, **_):
        device = simulated_cuda.installed()
        attention = sum(count for name, count in device.operators.items() if name.endswith(("attention", "n_forward")))
        if state.global_step == state.max_steps:
            Path(args.output_dir, "cost.txt").write_text(f"{attention:,} attention calls, {device}")


def training():
    """Launches follow a model's depth and not its width, so this one has Qwen3-8B's layers and is narrow."""
    narrow = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.Qwen3Config(**QWEN3_8B | narrow | {"num_key_value_heads": 1, "head_dim": 16})
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(f"{folder}/model")
        byte_tokenizer().save_pretrained(f"{folder}/model")
        examples = [{"q": "word " * (n % 13 + 1), "a": "answer " * (n % 5 + 1)} for n in range(64)]
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(each) + "\n" for each in examples))
        job = [
            sys.executable,
            "-m",
            "tests.simulated_cuda",
            "--dry",
            "-m",
            "genexp",
            "wandb.mode=disabled",
            "precision=bf16",
        ]
        job += [f"model.name={folder}/model", f"data.path={folder}/rows.jsonl", "data.prompt=q", "data.target=a"]
        job += ["trainer.max_steps=2", "++trainer.callbacks=[{_target_:tests.simulated_cuda.example.Report}]"]
        for rows, fast in ((4, True), (32, True), (32, False)):
            run = Path(folder, f"{rows}-{fast}")
            own = [f"trainer.per_device_train_batch_size={rows}", f"model.fast_training={fast}", f"hydra.run.dir={run}"]
            if (done := subprocess.run(job + own, capture_output=True, text=True)).returncode:
                sys.exit(done.stdout + done.stderr)
            print(f"{rows} rows, fast_training={fast}: {(run / 'cost.txt').read_text()}", flush=True)


def sharding(ranks=8, rows=128):
    """What one more token in every row costs a rank while the weights stay sharded. One process stands for all."""
    device = simulated_cuda.install(memory_gb=80, dry=True)
    from genexp.backends.local import LocalBackend
    from genexp.codecs.kinds import codec_for
    from genexp.evaluation.registry import build_evaluators
    from genexp.evaluation.task_setup import make_tasks
    from tests.support.collectives import counted_collectives
    from tests.support.models import generation_of, sharded

    os.environ.update(SIMULATED_CUDA_FAKE_RANKS="1", WORLD_SIZE=str(ranks))
    torch.distributed.init_process_group()
    configs = {"Qwen3-8B": transformers.Qwen3Config(**QWEN3_8B), "Llama-70B": transformers.LlamaConfig(**LLAMA_70B)}
    for name, config in configs.items():
        device.memory_gb = 200  # It is built whole, and then sharded.
        with torch.device("cuda"):
            model = sharded(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16))
        gc.collect()
        device.memory_gb = 80
        codec, costs = codec_for(model, byte_tokenizer()), []
        for new_tokens in (2, 3):
            evaluator = generation_of([f"{row:03} words" for row in range(rows)], max_new_tokens=new_tokens)
            task = make_tasks(build_evaluators({"x": evaluator}), codec)[0]
            device.reset()
            backend = LocalBackend(model, codec, "sharded")
            with counted_collectives() as counts, backend.serve("x", "auto", lambda _: None) as served:
                task.evaluator.predict(served, [unit.request for unit in task.predictor.units])
            costs.append(counts)
        step = costs[1] - costs[0]
        print(
            f"{name} on {ranks} ranks, {rows} rows each. A step: {step['votes']:g} votes, {step['all-gathers']:g} "
            f"all-gathers, {step['bytes'] / 1e9:.1f} GB, or {step['bytes'] / rows / 1e6:.0f} MB a token. {device}",
            flush=True,
        )
        del model, backend, served


if __name__ == "__main__":
    for measurement in sys.argv[1:] or ("decoding", "training", "sharding"):
        {"decoding": decoding, "training": training, "sharding": sharding}[measurement]()

"""Two measurements on a simulated 80 GB card: `python -m tests.simulated_cuda.example [decoding] [training]`."""

import json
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


if __name__ == "__main__":
    for measurement in sys.argv[1:] or ("decoding", "training"):
        {"decoding": decoding, "training": training}[measurement]()

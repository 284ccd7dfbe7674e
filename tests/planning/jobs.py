"""Jobs on models that have a config and a tokenizer, and no weights."""

import json
import os
import subprocess
import sys

import transformers

from genexp.models.tiny import tiny_tokenizer
from tests.support.jobs import ROOT, merged

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim")


def _sizes(model_type, *sizes, **more):
    common = {"model_type": model_type, "num_key_value_heads": 8, "max_position_embeddings": 40960}
    return common | dict(zip(_SIZES, sizes, strict=True)) | more


LLAMA_1B = _sizes("llama", 128256, 2048, 8192, 16, 32, 64, tie_word_embeddings=True)
QWEN3_8B = _sizes("qwen3", 151936, 4096, 12288, 36, 32, 128)
LLAMA_70B = _sizes("llama", 128256, 8192, 28672, 80, 64, 128)
SMALL = _sizes("llama", 16000, 1024, 4096, 6, 16, 64)
EXPERTS = SMALL | {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
EXPERTS["mlp_only_layers"] = [0, 1]

SHARDED = {"fsdp": {"strategy": "full_shard"}}
LORA = {"model": {"lora": True, "dtype": "bfloat16"}}


def job(folder, sizes, *layers, rows=4, tokens=1024):
    """Return the config of a bfloat16 job whose batches have `rows` rows of `tokens` tokens, half with loss."""
    transformers.AutoConfig.for_model(**sizes).save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    row = {"question": "q" * (tokens // 2 - 1), "answer": "a" * (tokens // 2 - 1)}
    base = {
        "model": {"name": str(folder / "model")},
        "precision": "bf16",
        "data": {"rows": [row] * 128, "prompt": "question", "target": "answer"},
        "trainer": {"max_steps": 3, "per_device_train_batch_size": rows},
        "wandb": {"mode": "disabled"},
    }
    return merged(base, *layers)


def simulated_peak_gb(folder, values, gpus):
    """Return the peak of the job's first two training steps on the simulated device."""
    (folder / "job.json").write_text(json.dumps(values))
    environment = dict(os.environ, WORLD_SIZE=str(gpus), RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    if gpus > 1:
        environment |= {"SIMULATED_CUDA_FAKE_RANKS": "1", "LOCAL_RANK": "0"}
    command = [sys.executable, "-m", "tests.planning.simulated_rank", str(folder)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return float((folder / "peak_gb").read_text())

"""The plan's peak against that of the real job on the simulated GPU. Each job runs in a process of its own."""

import pytest

from genexp.planning.summary import summarise_plan
from genexp.runs.config import parse_config
from tests.planning.jobs import EXPERTS, LLAMA_1B, LORA, QWEN3_8B, SHARDED, SMALL, job, simulated_peak_gb

pytestmark = pytest.mark.cuda_sim

# A dry run of all 36 layers takes minutes.
SHALLOW_8B = QWEN3_8B | {"num_hidden_layers": 6}
PADDED = {"model": {"fast_training": False, "freeze": ["embed_tokens", "layers.0"]}, "trainer": {"optim": "adafactor"}}
CHECKPOINTED = {"fsdp": {"strategy": "shard_grad_op"}, "trainer": {"activation_checkpointing": True}}
JOBS = {
    "1b_full": (LLAMA_1B, 1, []),
    "1b_lora": (LLAMA_1B, 1, [LORA]),
    "8b_full": (SHALLOW_8B, 8, [SHARDED]),
    "8b_lora": (SHALLOW_8B, 8, [SHARDED, LORA]),
    "ddp_with_accumulation": (SMALL, 4, [{"trainer": {"gradient_accumulation_steps": 2, "optim": "adamw_torch"}}]),
    "shard_grad_op_with_checkpointing": (SMALL, 4, [CHECKPOINTED]),
    "padded_and_partly_frozen": (SMALL, 1, [PADDED]),
    "experts_with_hybrid_shard": (EXPERTS, 4, [{"fsdp": {"strategy": "hybrid_shard", "shard_size": 2}}]),
    "float32_with_offload": (SMALL, 4, [SHARDED, {"fsdp": {"cpu_offload": True}, "precision": "fp32"}]),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_plan_is_near_the_simulated_peak(name, tmp_path):
    sizes, gpus, layers = JOBS[name]
    values = job(tmp_path, sizes, *layers)
    plan = summarise_plan(parse_config(values | {"mode": "plan", "plan": {"gpus": gpus}}))
    assert plan["peak_gb"] == pytest.approx(simulated_peak_gb(tmp_path, values, gpus), rel=0.05)

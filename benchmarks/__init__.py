"""genexp beside its peers. docs/performance.md gives the method and the figures."""

import os

# Set before torch loads, for genexp and its peers alike.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.update(
    WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo"
)

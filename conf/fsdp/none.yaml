# No sharding: one process, or DDP on several ranks.
strategy: none
eval_weights: auto

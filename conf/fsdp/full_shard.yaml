# Weights, gradients and optimizer state are sharded over all ranks.
strategy: full_shard
eval_weights: auto

# Sharded within each node, and replicated across nodes.
strategy: hybrid_shard
eval_weights: auto

# As full_shard, but weights stay gathered from the forward pass to the backward pass.
strategy: shard_grad_op
eval_weights: auto

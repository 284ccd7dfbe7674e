# @package _global_
# A chat model learns to answer tersely, with LoRA. For your own `messages`, set data.path and eval.answers.data.path.
defaults:
  - override /model: smollm2_instruct
  - override /fsdp: full_shard

model:
  lora: {r: 8}
data: {path: "generated:dates", split: train, messages: messages, max_length: 512}
trainer: {max_steps: 20, eval_steps: 10, logging_steps: 5, learning_rate: 1.0e-3, per_device_train_batch_size: 4}
select: heldout/perplexity
eval:
  answers:
    type: text_overlap
    data: {path: "generated:dates", split: validation, limit: 32, messages: messages}
    generate: {max_new_tokens: 32}
  heldout:
    type: perplexity
    data: ${eval.answers.data}

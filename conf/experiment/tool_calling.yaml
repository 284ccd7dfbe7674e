# @package _global_
# SmolLM2 learns to call tools, with LoRA. For your own `messages` and `tools`, set data.path and eval.calls.data.path.
defaults:
  - override /model: smollm2_tools
  - override /fsdp: full_shard

precision: auto
model:
  lora: {r: 16}
data: {path: "generated:tools", split: train, messages: messages, tools: tools, max_length: 1024}
trainer: {max_steps: 40, eval_steps: 10, logging_steps: 5, learning_rate: 1.5e-3, per_device_train_batch_size: 3}
select: calls/call_accuracy
eval:
  calls:
    type: tool_calls
    data: {path: "generated:tools", split: validation, limit: 48, messages: messages, tools: tools}
    generate: {max_new_tokens: 96}

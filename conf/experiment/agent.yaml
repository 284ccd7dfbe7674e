# @package _global_
# SmolLM2 learns to call two tools in turn, and an Inspect task runs them. For a task of your own, set eval.agent.task.
defaults:
  - override /model: smollm2_tools
  - override /fsdp: full_shard

precision: auto
model:
  lora: {r: 16}
data: {path: "generated:parcels", split: train, messages: messages, tools: tools, max_length: 1024}
trainer: {max_steps: 24, eval_steps: 12, logging_steps: 4, learning_rate: 2e-3, per_device_train_batch_size: 2}
select: agent/includes/accuracy
eval:
  agent:
    type: inspect
    task: genexp.evaluators.agents.example_task@parcels
    limit: 32
    generate: {max_new_tokens: 40}

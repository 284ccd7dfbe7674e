model:
  name: generated:gpt2
  config:
    n_embd: 4
    n_layer: 1
    n_head: 1
    n_positions: 64
data:
  path: generated:dates
  prompt: 'Date: {{date}}

    ISO:'
  target: iso
  split: train
  limit: 48
trainer:
  max_steps: 4
  logging_steps: 1
  learning_rate: 0.003
  per_device_train_batch_size: 4
  eval_steps: 2
  save_steps: 2
launch:
  device: cpu
wandb:
  mode: disabled
fsdp:
  strategy: full_shard
select: heldout/perplexity
eval:
  heldout:
    type: perplexity
    data:
      path: generated:dates
      prompt: 'Date: {{date}}

        ISO:'
      target: iso
      split: validation
      limit: 3
  dates:
    type: exact_match
    data:
      path: generated:dates
      prompt: 'Date: {{date}}

        ISO:'
      target: iso
      split: validation
      limit: 3
    generate:
      max_new_tokens: 4
resume: null
overwrite: false

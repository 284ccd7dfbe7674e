model:
  name: generated:gpt2
  config:
    n_embd: 8
    n_layer: 1
    n_head: 2
    n_positions: 64
    resid_pdrop: 0.1
  lora:
    r: 2
data:
  rows:
  - messages:
    - role: user
      content: 0+1?
    - role: assistant
      content: '1'
    - role: user
      content: Again
    - role: assistant
      content: '1'
  - messages:
    - role: user
      content: 1+1?
    - role: assistant
      content: '2'
    - role: user
      content: Again
    - role: assistant
      content: '2'
  - messages:
    - role: user
      content: 2+1?
    - role: assistant
      content: '3'
    - role: user
      content: Again
    - role: assistant
      content: '3'
  - messages:
    - role: user
      content: 3+1?
    - role: assistant
      content: '4'
    - role: user
      content: Again
    - role: assistant
      content: '4'
  - messages:
    - role: user
      content: 4+1?
    - role: assistant
      content: '5'
    - role: user
      content: Again
    - role: assistant
      content: '5'
  - messages:
    - role: user
      content: 5+1?
    - role: assistant
      content: '6'
    - role: user
      content: Again
    - role: assistant
      content: '6'
  - messages:
    - role: user
      content: 6+1?
    - role: assistant
      content: '7'
    - role: user
      content: Again
    - role: assistant
      content: '7'
  - messages:
    - role: user
      content: 7+1?
    - role: assistant
      content: '8'
    - role: user
      content: Again
    - role: assistant
      content: '8'
  messages: messages
trainer:
  max_steps: 6
  logging_steps: 1
  learning_rate: 0.01
  per_device_train_batch_size: 2
  eval_steps: 2
  save_steps: 2
  save_total_limit: 1
launch:
  device: cpu
wandb:
  mode: disabled
fsdp:
  strategy: full_shard
select: chat/perplexity
eval:
  chat:
    type: perplexity
    data:
      rows:
      - messages:
        - role: user
          content: 0+1?
        - role: assistant
          content: '1'
        - role: user
          content: Again
        - role: assistant
          content: '1'
      - messages:
        - role: user
          content: 1+1?
        - role: assistant
          content: '2'
        - role: user
          content: Again
        - role: assistant
          content: '2'
      messages: messages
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

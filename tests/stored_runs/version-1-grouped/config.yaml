# The resolved config of a genexp run.
model:
  name: generated:gpt2
  config:
    n_embd: 8
    n_layer: 1
    n_head: 2
    n_positions: 16
data:
  rows:
  - q: 0+0=
    a: '0'
    size: small
  - q: 0+1=
    a: '1'
    size: small
  - q: 0+2=
    a: '2'
    size: small
  - q: 1+0=
    a: '1'
    size: small
  - q: 1+1=
    a: '2'
    size: small
  - q: 1+2=
    a: '3'
    size: small
  - q: 2+0=
    a: '2'
    size: small
  - q: 2+1=
    a: '3'
    size: small
  prompt: q
  target: a
trainer:
  max_steps: 6
  eval_steps: 2
  save_steps: 2
  logging_steps: 1
  learning_rate: 0.01
  per_device_train_batch_size: 2
launch:
  device: cpu
wandb:
  mode: disabled
select: loss/macro/loss
eval:
  loss:
    type: perplexity
    data:
      rows:
      - q: 2+0=
        a: '2'
        size: small
      - q: 2+1=
        a: '3'
        size: small
      - q: 2+2=
        a: '4'
        size: large
      - q: 3+0=
        a: '3'
        size: small
      - q: 3+1=
        a: '4'
        size: large
      - q: 3+2=
        a: '5'
        size: large
      prompt: q
      target: a
    group_by: size
    bootstrap: 20
  sums:
    type: exact_match
    data:
      rows:
      - q: 2+0=
        a: '2'
        size: small
      - q: 2+1=
        a: '3'
        size: small
      - q: 2+2=
        a: '4'
        size: large
      - q: 3+0=
        a: '3'
        size: small
      - q: 3+1=
        a: '4'
        size: large
      - q: 3+2=
        a: '5'
        size: large
      prompt: q
      target: a
    group_by: size
    bootstrap: 20
    generate:
      max_new_tokens: 3
resume: null
overwrite: false
# End of the config.

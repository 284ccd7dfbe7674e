defaults:
  - _self_
  - model: gpt2
  - fsdp: none
  - trainer: default
  - data: none
  - eval: []
  - runtime

mode: train
seed: 42
resume: null
overwrite: false
select: null
early_stopping: {patience: null, min_delta: 0.0}
prune: {after: null}
launch: {device: auto, nproc: auto, timeout: 1800}
wandb: {mode: auto, project: "${oc.env:WANDB_PROJECT,genexp}", group: null, tags: []}
eval: {}

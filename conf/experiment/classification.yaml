# @package _global_
# DistilBERT sorts support tickets. For your own, set data.path, data.text, data.label and eval.topics.data.path.
defaults:
  - override /model: distilbert
  - override /fsdp: full_shard
  - override /data: tickets

trainer: {max_steps: 30, eval_steps: 10, logging_steps: 5, learning_rate: 1.0e-4}
select: topics/f1_macro
eval:
  topics:
    type: classification
    data: {path: "generated:tickets", split: validation, text: "${data.text}", label: "${data.label}"}

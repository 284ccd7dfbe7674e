# @package _global_
# An encoder-decoder learns to rewrite dates. For your own pairs, set path, prompt and target in data and eval.dates.data.
defaults:
  - override /model: flan_t5_small
  - override /fsdp: full_shard
  - override /data: dates

trainer: {max_steps: 30, eval_steps: 15, logging_steps: 5, learning_rate: 1.0e-3}
eval:
  dates:
    type: exact_match
    data: {path: "generated:dates", split: validation, limit: 64, prompt: "${data.prompt}", target: "${data.target}"}
    generate: {max_new_tokens: 16}
  overlap:
    type: text_overlap
    data: ${eval.dates.data}
    generate: ${eval.dates.generate}

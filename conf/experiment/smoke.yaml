# @package _global_
# The whole path in under a minute, on two sharded ranks, with nothing to download.
defaults:
  - override /model: tiny
  - override /fsdp: full_shard
  - override /data: dates

data: {limit: 512}
trainer: {max_steps: 40, eval_steps: 20, save_steps: 20, learning_rate: 3.0e-3}
select: heldout/perplexity
eval:
  heldout:
    type: perplexity
    data: {path: "generated:dates", split: validation, limit: 32, prompt: "Date: {{date}}\nISO:", target: iso}
  dates:
    type: exact_match
    data: {path: "generated:dates", split: validation, limit: 32, prompt: "Date: {{date}}\nISO:", target: iso}
    generate: {max_new_tokens: 12}

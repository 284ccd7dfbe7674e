# @package _global_
# GPT-2 learns to rewrite dates in ISO form, on sharded ranks.
defaults:
  - override /model: gpt2
  - override /fsdp: full_shard
  - override /data: dates

trainer: {max_steps: 18, eval_steps: 6, logging_steps: 3, learning_rate: 2.0e-4, warmup_steps: 2}
eval:
  dates:
    type: exact_match
    data: {path: "generated:dates", split: validation, limit: 96, prompt: "Date: {{date}}\nISO:", target: iso}
    generate: {max_new_tokens: 10, stop: ["\n"]}
  heldout:
    type: perplexity
    data: ${eval.dates.data}

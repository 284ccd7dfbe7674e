# @package _global_
# Worked solutions, scored on their final number. For local files, set data.path and eval.gsm8k.data.path.
defaults:
  - override /model: gpt2
  - override /fsdp: full_shard
  - override /data: gsm8k

trainer: {max_steps: 200, eval_steps: 100, save_steps: 100, save_total_limit: 2, per_device_train_batch_size: 4}
eval:
  gsm8k:
    type: exact_match
    data: {path: openai/gsm8k, name: main, split: test, limit: 128, prompt: "${data.prompt}", target: answer}
    generate: {max_new_tokens: 200, stop: ["Question:"]}
    extract: '#### *(-?\$?[0-9][0-9.,]*)'
    normalize: numeric
  solutions:
    type: perplexity
    data: ${eval.gsm8k.data}

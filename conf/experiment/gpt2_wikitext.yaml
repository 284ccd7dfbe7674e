# @package _global_
# Language modelling. For local files, set data.path and eval.wiki.data.path.
defaults:
  - override /model: gpt2
  - override /fsdp: full_shard
  - override /data: wikitext

trainer: {max_steps: 200, eval_steps: 50, save_steps: 50, save_total_limit: 2, per_device_train_batch_size: 2}
select: wiki/perplexity
eval:
  wiki:
    type: perplexity
    data: {path: Salesforce/wikitext, name: wikitext-2-raw-v1, split: validation, text: text, on_empty: skip, limit: 256}

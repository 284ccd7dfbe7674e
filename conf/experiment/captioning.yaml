# @package _global_
# SmolVLM learns to caption drawn shapes, with LoRA. For COCO files, set data.path and eval.captions.data.path.
defaults:
  - override /model: smolvlm
  - override /fsdp: full_shard
  - override /data: shapes

model:
  lora: {r: 8}
trainer: {max_steps: 12, eval_steps: 6, logging_steps: 2, learning_rate: 1.0e-3, per_device_train_batch_size: 2}
select: captions/cider
eval:
  captions:
    type: captioning
    data: {path: "generated:shapes", split: validation, chat: "${data.chat}", instruction: "${data.instruction}"}
    generate: {max_new_tokens: 20}

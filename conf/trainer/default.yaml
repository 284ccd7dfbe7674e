# Any field of transformers' TrainingArguments may go here, and with `method: dpo` or `grpo` any of TRL's config.
learning_rate: ${genexp_learning_rate:}  # 5e-5, or TRL's 1e-6 for its methods
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
num_train_epochs: 3
max_steps: -1
warmup_steps: 0
weight_decay: 0.0
logging_steps: 10
eval_on_start: true

# Any field of transformers' TrainingArguments may go here.
learning_rate: 5.0e-5
per_device_train_batch_size: 8
gradient_accumulation_steps: 1
num_train_epochs: 3
max_steps: -1
warmup_steps: 0
weight_decay: 0.0
logging_steps: 10
eval_on_start: true

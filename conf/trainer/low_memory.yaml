defaults:
  - default
  - _self_

per_device_train_batch_size: 1
gradient_accumulation_steps: 8
activation_checkpointing: true

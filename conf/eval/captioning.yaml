# Reads the test split of the training data. Point eval.captioning.data elsewhere to change that.
defaults:
  - /like_training_prompts@captioning.data
  - _self_

captioning:
  type: captioning
  generate: {max_new_tokens: 32}

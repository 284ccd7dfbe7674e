# Reads the test split of the training data. Point eval.text_overlap.data elsewhere to change that.
defaults:
  - /like_training_prompts@text_overlap.data
  - _self_

text_overlap:
  type: text_overlap
  generate: {max_new_tokens: 128}

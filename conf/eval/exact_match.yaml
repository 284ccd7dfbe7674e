# Reads the test split of the training data. Point eval.exact_match.data elsewhere to change that.
defaults:
  - /like_training_prompts@exact_match.data
  - _self_

exact_match:
  type: exact_match
  generate: {max_new_tokens: 32, stop: ["\n"]}

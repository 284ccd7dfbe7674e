mmlu:
  type: lm_eval
  tasks: [mmlu]
  num_fewshot: 5

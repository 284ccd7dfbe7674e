hellaswag:
  type: lm_eval
  tasks: [hellaswag]
  num_fewshot: 0

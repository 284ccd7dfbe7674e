arc_easy:
  type: lm_eval
  tasks: [arc_easy]
  num_fewshot: 0

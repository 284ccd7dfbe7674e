# Named apart from the evaluator of +experiment=gpt2_gsm8k, which it would otherwise merge into.
gsm8k_harness:
  type: lm_eval
  tasks: [gsm8k]
  num_fewshot: 5

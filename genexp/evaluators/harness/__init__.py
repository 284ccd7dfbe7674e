"""lm-evaluation-harness's tasks. It makes the prompts and the metrics, and genexp answers the requests."""

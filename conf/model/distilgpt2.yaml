name: distilbert/distilgpt2
dtype: float32

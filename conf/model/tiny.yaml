# Two layers with random weights, built in memory.
name: generated:gpt2
dtype: float32

name: openai-community/gpt2
dtype: float32

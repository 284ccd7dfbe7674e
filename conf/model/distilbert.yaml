name: distilbert/distilbert-base-uncased
dtype: float32

name: google/flan-t5-small
dtype: float32

path: generated:shapes
split: train
chat: true
instruction: Describe the image in a few words.

path: generated:tickets
split: train
text: text
label: topic

path: generated:dates
split: train
prompt: "Date: {{date}}\nISO:"
target: iso

path: openai/gsm8k
name: main
split: train
prompt: "Question: {{question}}\nAnswer:"
target: answer

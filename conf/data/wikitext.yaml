path: Salesforce/wikitext
name: wikitext-2-raw-v1
split: train
text: text
# The hub dataset keeps blank lines as rows.
on_empty: skip
max_length: 512

# Reads the test split of the training data. Point eval.perplexity.data elsewhere to change that.
defaults:
  - /like_training_prompts@perplexity.data
  - _self_

perplexity:
  type: perplexity
  data:
    text: ${oc.select:data.text,null}
    separator: ${oc.select:data.separator,' '}
    on_empty: ${oc.select:data.on_empty,error}

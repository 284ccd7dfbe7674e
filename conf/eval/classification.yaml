# Reads the test split of the training data. Point eval.classification.data elsewhere to change that.
defaults:
  - /like_training@classification.data
  - _self_

classification:
  type: classification
  data:
    text: ${oc.select:data.text,null}
    text_pair: ${oc.select:data.text_pair,null}
    prompt: ${oc.select:data.prompt,null}
    label: ${oc.select:data.label,null}

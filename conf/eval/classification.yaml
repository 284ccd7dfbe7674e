# Reads the test split of the training data. Point eval.classification.data elsewhere to change that.
classification:
  type: classification
  data:
    path: ${data.path}
    name: ${oc.select:data.name,null}
    split: test
    text: ${oc.select:data.text,null}
    text_pair: ${oc.select:data.text_pair,null}
    prompt: ${oc.select:data.prompt,null}
    label: ${oc.select:data.label,null}

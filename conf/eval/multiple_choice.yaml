# Reads the test split of the training data. Point eval.multiple_choice.data elsewhere to change that.
defaults:
  - /like_training@multiple_choice.data
  - _self_

multiple_choice:
  type: multiple_choice
  data:
    prompt: ${oc.select:data.prompt,null}
    choices: ${oc.select:data.choices,null}
    label: ${oc.select:data.label,null}

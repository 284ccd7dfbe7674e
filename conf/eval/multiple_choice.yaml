# Reads the test split of the training data. Point eval.multiple_choice.data elsewhere to change that.
multiple_choice:
  type: multiple_choice
  data:
    path: ${data.path}
    name: ${oc.select:data.name,null}
    split: test
    prompt: ${oc.select:data.prompt,null}
    choices: ${oc.select:data.choices,null}
    label: ${oc.select:data.label,null}

# Reads the test split of the training data. Point eval.text_overlap.data elsewhere to change that.
text_overlap:
  type: text_overlap
  data:
    path: ${data.path}
    name: ${oc.select:data.name,null}
    split: test
    prompt: ${oc.select:data.prompt,null}
    target: ${oc.select:data.target,null}
    messages: ${oc.select:data.messages,null}
    chat: ${oc.select:data.chat,false}
    system: ${oc.select:data.system,null}
    prefix: ${oc.select:data.prefix,''}
    instruction: ${oc.select:data.instruction,null}
  generate: {max_new_tokens: 128}

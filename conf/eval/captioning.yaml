# Reads the test split of the training data. Point eval.captioning.data elsewhere to change that.
captioning:
  type: captioning
  data:
    path: ${data.path}
    name: ${oc.select:data.name,null}
    split: test
    image: ${oc.select:data.image,null}
    prompt: ${oc.select:data.prompt,null}
    target: ${oc.select:data.target,null}
    messages: ${oc.select:data.messages,null}
    chat: ${oc.select:data.chat,false}
    system: ${oc.select:data.system,null}
    prefix: ${oc.select:data.prefix,''}
    instruction: ${oc.select:data.instruction,null}
  generate: {max_new_tokens: 32}

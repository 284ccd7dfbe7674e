# Reads the test split of the training data. Point eval.exact_match.data elsewhere to change that.
exact_match:
  type: exact_match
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
  generate: {max_new_tokens: 32, stop: ["\n"]}

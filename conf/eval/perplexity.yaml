# Reads the test split of the training data. Point eval.perplexity.data elsewhere to change that.
perplexity:
  type: perplexity
  data:
    path: ${data.path}
    name: ${oc.select:data.name,null}
    split: test
    text: ${oc.select:data.text,null}
    prompt: ${oc.select:data.prompt,null}
    target: ${oc.select:data.target,null}
    messages: ${oc.select:data.messages,null}
    chat: ${oc.select:data.chat,false}
    system: ${oc.select:data.system,null}
    prefix: ${oc.select:data.prefix,''}
    instruction: ${oc.select:data.instruction,null}
    separator: ${oc.select:data.separator,' '}
    on_empty: ${oc.select:data.on_empty,error}

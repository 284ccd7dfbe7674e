# Reads the test split of the training data. Point eval.exact_match.data elsewhere to change that.
defaults:
  - /like_training@exact_match.data
  - _self_

exact_match:
  type: exact_match
  data:
    prompt: ${oc.select:data.prompt,null}
    target: ${oc.select:data.target,null}
    messages: ${oc.select:data.messages,null}
    tools: ${oc.select:data.tools,null}
    template_args: ${oc.select:data.template_args,null}
    image: ${oc.select:data.image,null}
    image_root: ${oc.select:data.image_root,null}
    chat: ${oc.select:data.chat,false}
    system: ${oc.select:data.system,null}
    prefix: ${oc.select:data.prefix,''}
    instruction: ${oc.select:data.instruction,null}
  generate: {max_new_tokens: 32, stop: ["\n"]}

# Reads the test split of the training data. Point eval.perplexity.data elsewhere to change that.
defaults:
  - /like_training@perplexity.data
  - _self_

perplexity:
  type: perplexity
  data:
    text: ${oc.select:data.text,null}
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
    separator: ${oc.select:data.separator,' '}
    on_empty: ${oc.select:data.on_empty,error}

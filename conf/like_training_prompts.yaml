# like_training.yaml, for the presets that prompt the model as training does.
defaults:
  - like_training
  - _self_

# These follow the training data even when the evaluator reads another path.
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

# SmolLM2's own template drops tools and their calls. This one keeps its turns, and adds those.
name: HuggingFaceTB/SmolLM2-135M-Instruct
dtype: float32
chat_template: |-
  {%- set has_system = messages[0].role == 'system' -%}
  {{ '<|im_start|>system\n' + (messages[0].content if has_system else 'You are a helpful assistant.') }}
  {%- if tools %}{{ '\nTools:' }}{% endif -%}
  {%- for tool in tools or [] -%}
    {%- set function = tool.function -%}
    {{ '\n' + function.name + '(' }}
    {%- for key, about in ((function.parameters or {}).properties or {}).items() -%}
      {{ key + ': ' ~ about.type + ('' if loop.last else ', ') }}
    {%- endfor -%}
    {{ '): ' ~ function.description }}
  {%- endfor -%}
  {{ '<|im_end|>\n' }}
  {%- for message in messages[1 if has_system else 0:] -%}
    {{ '<|im_start|>' + message.role + '\n' + message.content }}
    {%- for call in message.tool_calls or [] -%}
      {{ '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson + '</tool_call>' }}
    {%- endfor -%}
    {{ '<|im_end|>\n' }}
  {%- endfor -%}
  {%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif -%}

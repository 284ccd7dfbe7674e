# The primary config of `resume=DIR`. The run's saved config takes the place of every default.
defaults:
  - saved_run
  - model: null
  - fsdp: null
  - trainer: null
  - data: null
  - eval: []
  - runtime

# @package _global_
# Use as: python -m genexp +experiment=NAME +sweep=optuna. Needs the `optuna` extra.
defaults:
  - override /hydra/sweeper: optuna

hydra:
  mode: MULTIRUN
  sweeper:
    direction: ${genexp_direction:}
    n_trials: 12
    n_jobs: 1
    sampler: {seed: 0, n_startup_trials: 4}
    params:
      trainer.learning_rate: tag(log, interval(1e-5, 1e-2))

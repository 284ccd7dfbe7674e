# How genexp sets Hydra up.
defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  job: {name: genexp, chdir: false}
  # Hydra's own copy of the config would hold secrets.
  output_subdir: null
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweep_${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
  callbacks:
    genexp: {_target_: genexp.app.hydra_app.NoteFolders}
  help:
    template: |
      genexp trains a model and scores what it generates.

        python -m genexp +experiment=smoke                         train
        python -m genexp +experiment=smoke mode=eval               also: mode=score, mode=preview, mode=plan
        python -m genexp -m +experiment=smoke seed=1,2             sweep
        python -m genexp --config-dir my_conf +experiment=mine     your own experiment
        python -m genexp resume=RUN                                continue a run
        python -m genexp evaluate RUN --steps all                  score its checkpoints
        python -m genexp rescore RUN                               score its saved answers again
        python -m genexp report|compare|runs|export|workspace --help

      Config groups (pick with group=option):

      $APP_CONFIG_GROUPS
      Config (change with key=value):

      $CONFIG

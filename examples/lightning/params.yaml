seeds: [0]
code: project

data:
  path: data/digits.csv
  target: expcore.lightning.data
  params:
    module: {target: project.lit_digits.Digits, params: {file: data/digits.csv}}

model:
  target: project.lit_digits.Classifier
  params: {width: 128, lr: 0.01}

task:
  target: expcore.lightning.Module

optimizer: null                   # configure_optimizers makes it

train:
  epochs: 15
  batch_size: 64                  # that of the data module's loader
  monitor: val/acc                # the module logs it as val_acc

evaluate:
  path: project/evaluation.py

# The base learns from five labelled digits of each class. The variants also use the other digits, unlabelled.
seeds: [0, 1, 2]
code: project

data:
  path: data/digits.csv
  target: project.transfer.digits
  params: {labelled: 5}
model: {target: project.transfer.Network, params: {width: 128}}
optimizer: {target: torch.optim.AdamW, params: {lr: 0.003}}
train: {steps: 200, eval_every: 50, monitor: null, device: cpu}

evaluate:
  path: project/evaluation.py
  data:
    shifted: {path: data/digits.csv, target: project.transfer.moved_right}

variants:
  pretrain:
    seeds: [0]
    data: {params: {labelled: null}}
    task: {target: project.transfer.Masked}
    train: {steps: 2000, eval_every: 500}
  tuned:
    optimizer: {params: {lr: 0.001}}
    train: {init: {from: pretrain, part: model, exclude: [head]}}
  student:
    data: {params: {labelled: null}}
    model: {params: {width: 32}}
    task:
      target: project.transfer.Distil
      params: {teacher: {target: expcore.trained, params: {name: tuned}}}
    train: {steps: 600, eval_every: 200}

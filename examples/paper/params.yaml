# Two methods on two datasets, and a fine-tuning. Copy this folder's content over a new project, and run
# `dvc repro paper/dvc.yaml`.
seeds: [0, 1, 2]
code: project

data: {path: data/digits.csv, target: project.parity.digits}
model: {target: expcore.models.MLP, params: {hidden: [64]}}
task: {target: expcore.tasks.Classification}
optimizer: {target: torch.optim.AdamW, params: {lr: 0.01}}
train: {steps: 200, eval_every: 10, batch_size: 128, device: cpu}
evaluate: {path: project/evaluation.py}

presets:
  dataset:
    digits: {}
    parity: {data: {params: {parity: true}}}
  method:
    mlp: {}
    linear: {model: {params: {hidden: []}}}

variants:
  digits-linear: {use: {dataset: digits, method: linear}}
  parity-linear: {use: {dataset: parity, method: linear}}
  parity-mlp: {use: {dataset: parity, method: mlp}}
  scratch:
    data: {params: {parity: true, labelled: 2}}
  tuned:
    data: {params: {parity: true, labelled: 2}}
    train: {init: {from: base, exclude: ["*2.*"]}}  # all but the last layer

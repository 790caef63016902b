seeds: [0]
code: project

data:
  path: data/digits.csv           # a stand-in: name any UTF-8 text file
  target: project.language_model.characters
  params: {context: 64, val: 0.1}

model:
  target: project.language_model.Transformer
  params: {layers: 4, heads: 4, width: 128, dropout: 0.0}

task:
  target: project.language_model.NextCharacter
  params: {sample_length: 500}

optimizer:
  target: torch.optim.AdamW
  params: {lr: 0.001, betas: [0.9, 0.99], weight_decay: 0.1}

scheduler:
  target: expcore.schedules.WarmupCosine
  params: {warmup: 100, floor: 0.0001}

train:
  steps: 2000
  batch_size: 12
  clip_norm: 1.0
  log_every: 10
  eval_every: 500
  monitor: val/loss

evaluate:
  path: project/evaluation.py

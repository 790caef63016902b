seeds: [0]
code: project

data:
  path: data/digits.csv
  target: project.gan.digits

model: null                       # the task builds its two networks

task:
  target: project.gan.Gan
  params: {latent: 16, width: 128}

optimizer:                        # each of the task's objectives gets one
  target: torch.optim.Adam
  params: {lr: 0.001, betas: [0.5, 0.999]}

scheduler: null

train:
  epochs: 100
  batch_size: 64
  log_every: 10
  monitor: null                   # a GAN's losses do not say which weights are best

evaluate:
  path: project/evaluation.py

seeds: [0]
code: project

data:
  path: data/README.md            # name a PNG or JPEG; any other file gives a pattern of rings
  target: project.image_fit.pixels
  params: {size: 48}

model: null                       # the task holds two networks, and one optimizer trains both

task:
  target: project.image_fit.ImageFit
  params:
    coarse: {target: project.image_fit.Field, params: {octaves: 2}}
    detail: {target: project.image_fit.Field, params: {octaves: 6}}

optimizer:
  target: torch.optim.Adam
  params: {lr: 0.005}

scheduler:
  target: expcore.schedules.WarmupCosine
  params: {warmup: 0.05}

train:
  steps: 1500
  batch_size: 256
  log_every: 10
  eval_every: 250
  monitor: val/psnr

evaluate:
  path: project/evaluation.py

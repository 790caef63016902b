seeds: [0]
code: project

data: null                        # the agent plays for its own

model: null

task:
  target: project.ppo.Agent
  params: {episodes: 10}

optimizer:
  target: torch.optim.Adam
  params: {lr: 0.001}

scheduler:
  target: torch.optim.lr_scheduler.LinearLR
  params: {start_factor: 1.0, end_factor: 0.0}

train:
  steps: 300                      # rollouts, of 256 turns each
  clip_norm: 0.5
  eval_every: 20
  monitor: val/return             # from Agent.validate
  loop:
    target: project.ppo.train
    params: {envs: 8, length: 32, passes: 20}

evaluate:
  path: project/evaluation.py

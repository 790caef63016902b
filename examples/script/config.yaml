seed: 0
steps: 2000
batch_size: 64
model:
  target: torch.nn.Linear
  params: {in_features: 8, out_features: 1}
optimizer:
  target: torch.optim.SGD
  params: {lr: 0.01, momentum: 0.9}

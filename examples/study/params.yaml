# Three methods on two datasets. The base is one cell of the table, and each variant is another.
# Copy this file into a new project and spirals.csv into its data/, and run `expcore repro`.
seeds: [0, 1, 2]
code: project

data: {path: data/digits.csv, params: {label: digit}}
model: {target: expcore.models.MLP, params: {hidden: []}}
task: {target: expcore.tasks.Classification}
optimizer: {target: torch.optim.AdamW, params: {lr: 0.01}}
train: {epochs: 20, batch_size: 128}
evaluate: {path: project/evaluation.py}

presets:
  dataset:
    digits: {}
    spirals: {data: {path: data/spirals.csv, params: {label: arm}}}
  method:
    linear: {}
    shallow: {model: {params: {hidden: [64]}}}
    deep: {model: {params: {hidden: [64, 64, 64]}}}

variants:
  digits-shallow: {use: {dataset: digits, method: shallow}}
  digits-deep: {use: {dataset: digits, method: deep}}
  spirals-linear: {use: {dataset: spirals, method: linear}}
  spirals-shallow: {use: {dataset: spirals, method: shallow}}
  spirals-deep: {use: {dataset: spirals, method: deep}}

# Every key is listed, since `dvc exp run -S key=value` only sets keys that exist.
seeds: [0, 1, 2]
code: project                     # your code folder

data:
  path: data/digits.csv           # a file or folder: a change to it retrains
  target: expcore.data.table      # called as target(path=Path, **params); returns expcore.Data
  folds: null                     # k for cross-validation: seed s is tested on fold s mod k
  params:
    label: digit
    val: 0.15
    test: 0.2
    scale: shared                 # one scale for all columns, as pixels need; columns scales each by itself

model:                            # any callable that returns a Module; or null
  target: project.models.ConvNet
  params: {}

task:                             # called as target(model, **params)
  target: expcore.tasks.Classification
  params: {}

optimizer:
  target: torch.optim.AdamW
  params:
    lr: 0.005

scheduler: null                   # or {target, params, interval: step | epoch | eval, monitor}

train:                            # everything here can change the result
  epochs: 15                      # exactly one of epochs and steps
  steps: null
  batch_size: 64                  # examples per optimizer step, over all processes and micro-batches
  micro_batches: 1                # pieces that a batch is split into, to save memory
  drop_last: false                # leave out an epoch's last, short batch
  shuffle_buffer: null            # examples to shuffle among, if the training split is a stream
  clip_norm: null                 # the largest total gradient norm
  ema: null                       # {decay, every, warmup}: keep a moving average of the weights
  precision: fp32                 # bf16, fp16
  tf32: null                      # on NVIDIA GPUs; null is torch's default, with TF32 for convolutions alone
  device: auto                    # cpu, cuda, mps
  threads: 1                      # or auto; the count changes the last bits
  processes: 1                    # more than 1 runs torchrun, with a GPU for each
  shard: null                     # true splits the model over the processes
  sync_batchnorm: false           # share BatchNorm's statistics among GPUs
  deterministic: true             # warns of an operation that cannot repeat; strict fails; false
  portable: true                  # the same bits on any x86-64 CPU with AVX2; a step there takes 1 to 2.5 times as long
  compile: false                  # torch.compile the task's networks
  memory_format: contiguous       # channels_last is often quicker for convolutions
  log_every: 1                    # steps between rows of history.csv
  eval_every: null                # steps between validations; null is each epoch
  monitor: val/loss               # keeps the weights that are best by this; null keeps the last
  patience: null                  # stop after this many validations with no gain
  keep_every: null                # steps between numbered snapshots of the weights
  save: all                       # trainable stores only what training changes, as adapters need
  track_code: imports             # only an edit to code that a run can reach retrains it; folder: any edit
  init: null                      # {path or from, part, exclude, partial, ema, trust}: a warm start
  continue_from: null             # in a variant: the configuration whose training it continues
  loop: null                      # {target, params}: your own loop, called as target(run, task, data)

evaluate:                         # a change here never retrains
  batch_size: 256
  path: project/evaluation.py     # code and data that only evaluation uses: a file or folder
  target: null                    # such as project.evaluation.noisy_digits
  params: {}
  data: {}                        # more test sets, such as {shifted: {path: data/shifted.csv}}

presets: {}                       # {axis: {name: changes}}, which a variant picks with use: {axis: name}
variants: {}                      # named changes to all of the above, each trained on every seed, such as
# variants:
#   sgd: {optimizer: {target: torch.optim.SGD, params: {lr: 0.1}}}
#   wide: {model: {params: {channels: 32}}}

runtime:                          # never changes the result, so a change here never retrains
  executor: null                  # {target, params}: a cluster for `expcore repro`, such as expcore.executors.Slurm
  workers: 0                      # processes that load data
  gpus: null                      # which ones to use, such as [1]
  nodes: 1                        # machines that share train.processes
  checkpoint_seconds: 60
  checkpoint_steps: null
  time_limit: null                # save and stop after this long, such as 90m or 12h
  slice_tensors: true             # cut batches straight from a TensorDataset's tensors
  tensorboard: false
  loggers: []                     # {target, params} of each tracker that also gets the scalars and images
  verbosity: info                 # debug, warning

verify:                           # read only by `expcore verify`
  tolerances: {}                  # how far a metric may move, such as {test/accuracy: 0.01}

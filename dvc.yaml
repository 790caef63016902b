stages:
  prepare-run:
    cmd: python -m stages.prepare_run
    # Everything that training reads. Add a line for each other file or folder that it needs.
    deps:
      - ${code}
      - ${data.path}
      - stages/prepare_run.py
      - stages/train_wrapper.py
      - expcore
    params: [seeds, code, data, model, task, optimizer, scheduler, train, evaluate]
    outs:
      - runs/plan.json:
          cache: false

  train-wrapper:
    foreach: ${seeds}
    do:
      cmd: python -m stages.train_wrapper --seed ${item}
      # The plan alone: DVC hashes dependencies after a stage, so it would record an edit made meanwhile.
      deps:
        - runs/plan.json
      outs:
        - runs/train/${item}

  evaluate:
    foreach: ${seeds}
    do:
      cmd: python -m stages.evaluate --seed ${item}
      deps:
        - runs/train/${item}
        - ${evaluate.path}
        - stages/evaluate.py
      params: [evaluate]
      outs:
        - runs/eval/${item}

  summarize:
    cmd: python -m stages.summarize
    deps:
      - runs/train
      - runs/eval
      - stages/summarize.py
    params: [seeds, evaluate]
    metrics:
      - results/metrics.json:
          cache: false
    outs:
      - results/seeds.csv:
          cache: false
      - results/report.md:
          cache: false
      - results/curves.svg:
          cache: false
      - results/record.json:
          cache: false
      - results/trace.csv:
          cache: false
      - results/plots:
          cache: false

plots:
  - results/plots/curves.csv:
      template: stages/plots/curves.json
      title: Learning curves (mean and range over seeds)
      x: step
      y: mean
  - results/plots/confusion.csv:
      template: stages/plots/confusion.json
      title: Confusion matrix (summed over seeds)
      x: predicted
      y: actual

vars:
  - variants: {}  # for a params.yaml that has no such key

stages:
  prepare-run:
    cmd: python -m stages.prepare_run
    # Every file that a run reads. `expcore doctor --fix` adds the lines that are missing.
    deps:
      - ${code}
      - ${data.path}
      - ${evaluate.path}
      - params.yaml
      - stages/prepare_run.py
      - stages/train_wrapper.py
      - expcore
    params:
      - params.yaml:  # all of it, since `variants` may be absent; each plan takes only its own part
    outs:
      - runs/plan.json:
          cache: false
      - runs/plans:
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
        - runs/plans/base/evaluation.json
        - stages/evaluate.py
      params: [evaluate]
      outs:
        - runs/eval/${item}

  train-variant:
    matrix:
      name: ${variants}
      seed: ${seeds}
    cmd: python -m stages.train_wrapper --variant ${item.name} --seed ${item.seed}
    deps:
      - runs/plans/${item.name}/plan.json
    outs:
      - runs/variants/${item.name}/train/${item.seed}

  evaluate-variant:
    matrix:
      name: ${variants}
      seed: ${seeds}
    cmd: python -m stages.evaluate --variant ${item.name} --seed ${item.seed}
    deps:
      - runs/variants/${item.name}/train/${item.seed}
      - runs/plans/${item.name}/evaluation.json
      - stages/evaluate.py
    outs:
      - runs/variants/${item.name}/eval/${item.seed}

  summarize:
    cmd: python -m stages.summarize
    deps:
      - runs/train
      - runs/eval
      - runs/variants
      - runs/plans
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
      - results/variants:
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

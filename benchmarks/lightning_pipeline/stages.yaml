# The peer's dvc.yaml. Under that name, DVC would take it for part of this repository's pipeline.
stages:
  prepare-run:
    cmd: python prepare_run.py
    deps: [data/digits.csv, project, prepare_run.py]
    params: [optimizer, train]
    outs: [runs/plan.json]
  train-wrapper:
    foreach: ${seeds}
    do:
      cmd: python fit.py train ${item}
      deps: [runs/plan.json, fit.py]
      outs: ["runs/train/${item}"]
  evaluate:
    foreach: ${seeds}
    do:
      cmd: python fit.py evaluate ${item}
      deps: ["runs/train/${item}", fit.py]
      outs: ["runs/eval/${item}"]
  summarize:
    cmd: python summarize.py
    deps: [runs/eval, summarize.py]
    metrics:
      - results/metrics.json:
          cache: false

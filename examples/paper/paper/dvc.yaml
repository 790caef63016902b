# `dvc repro paper/dvc.yaml` trains what is stale, and then builds the PDF. These stages have a file of their
# own so that an experiment or a sweep's trial does not build the paper, and fail on its claims.
stages:
  exhibits:
    wdir: ..
    cmd:
      - expcore table --rows method --columns dataset --metric test/accuracy --label mlp=MLP -o paper/table.tex
      - expcore report scratch tuned --metric val/loss --metric val/accuracy -o paper/curves.pdf
    deps: [results]
    outs:
      - paper/table.tex: {cache: false}
      - paper/curves.pdf: {cache: false}

  pdf:
    wdir: ..
    cmd:
      - expcore paper paper/main.tex
      - cd paper && pdflatex -halt-on-error -interaction=nonstopmode -draftmode main  # for the references
      - cd paper && pdflatex -halt-on-error -interaction=batchmode main
    deps: [results, paper/main.tex, paper/table.tex, paper/curves.pdf]
    outs:
      - paper/expcore.tex: {cache: false}
      - paper/expcore-record.json: {cache: false}
      - paper/main.pdf

"""The peer's first stage: params.yaml -> runs/plan.json."""

import json
from pathlib import Path

import yaml

params = yaml.safe_load(Path("params.yaml").read_text())
Path("runs").mkdir(exist_ok=True)
Path("runs/plan.json").write_text(json.dumps({**params["train"], **params["optimizer"]["params"]}))

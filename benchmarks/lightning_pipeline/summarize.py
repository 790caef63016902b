"""The peer's last stage: each metric's mean and standard deviation."""

import json
import statistics
from pathlib import Path

seeds = [json.loads(path.read_text()) for path in Path("runs/eval").glob("*/metrics.json")]
columns = {name: [seed[name] for seed in seeds] for name in seeds[0]}
summary = {name: [statistics.mean(each), statistics.stdev(each)] for name, each in columns.items()}
Path("results").mkdir(exist_ok=True)
Path("results/metrics.json").write_text(json.dumps(summary))

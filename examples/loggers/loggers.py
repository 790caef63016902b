"""Loggers for MLflow and Weights & Biases. Copy this file into your code folder."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any


def mlflow_name(name: str) -> str:
    """Return a name that MLflow takes. A changed one ends in a hash, so that it stays distinct."""
    safe = re.sub(r"[^\w. /-]|^[./]|/$|/(?=[./])", "_", name.replace("@", "_at_"))[:240]
    return name if safe == name else f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


class MLflow:
    def __init__(self, name: str, id: str, config: Mapping[str, Any], uri: str, experiment: str) -> None:
        from mlflow import MlflowClient

        self.client = MlflowClient(uri)
        found = self.client.get_experiment_by_name(experiment)
        home = found.experiment_id if found else self.client.create_experiment(experiment)
        earlier = self.client.search_runs([home], f"tags.expcore_id = '{id}'")
        run = earlier[0] if earlier else self.client.create_run(home, tags={"expcore_id": id}, run_name=name)
        self.run = run.info.run_id
        for key, value in config.items():
            # A resume may have other settings, and MLflow refuses to change a param.
            if run.data.params.get(mlflow_name(key), str(value)) == str(value):
                self.client.log_param(self.run, mlflow_name(key), value)
            else:
                self.client.set_tag(self.run, mlflow_name(f"resumed with {key}"), value)

    def log_scalars(self, values: Mapping[str, float], step: int) -> None:
        for key, value in values.items():
            self.client.log_metric(self.run, mlflow_name(key), value, step=step)

    def log_image(self, name: str, pixels: Any, step: int) -> None:
        self.client.log_image(self.run, pixels, key=mlflow_name(name), step=step, synchronous=True)

    def close(self) -> None:
        self.client.set_terminated(self.run)


class WeightsAndBiases:
    def __init__(
        self, name: str, id: str, config: Mapping[str, Any], project: str, mode: Any = "online"
    ) -> None:
        import wandb

        self.run = wandb.init(
            project=project, name=name, id=id, config=dict(config), mode=mode, resume="allow"
        )
        # An image can arrive before the scalars of earlier steps, and W&B's own step only goes forward.
        self.run.define_metric("*", step_metric="step")

    def log_scalars(self, values: Mapping[str, float], step: int) -> None:
        self.run.log({**values, "step": step})

    def log_image(self, name: str, pixels: Any, step: int) -> None:
        import wandb

        self.run.log({name: wandb.Image(pixels), "step": step})

    def close(self) -> None:
        self.run.finish()

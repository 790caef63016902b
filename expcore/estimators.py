"""Makes a module of an estimator with `fit` and `predict`. Its state dict is in skops' format."""

import inspect
import io
import json
import pkgutil
import zipfile
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from expcore.errors import UserError, listing

_PACKAGES = ("sklearn", "xgboost", "lightgbm")
"""The packages whose classes a stored estimator may contain, beside those that it is built from."""
_CONTAINERS = ("builtins.bytearray", "collections.OrderedDict", "collections.defaultdict", "numpy.dtype")
_LEAST_CHANCE = 1e-7  # A forest may rule the true class out, which would make the loss infinite.


class EstimatorModule(nn.Module):
    """Gives an estimator's log probabilities for `classes` classes, or with None its predicted numbers."""

    def __init__(self, estimator: Any, classes: int | None, trust: Sequence[str]) -> None:
        super().__init__()
        if not find_spec("skops"):
            raise UserError("expcore.tasks.Estimator needs the extra `estimators`. Run `pip install skops`.")
        self.estimator, self.classes = estimator, classes
        self._stored = torch.empty(0, dtype=torch.uint8)
        unfitted = _dumps(estimator)
        own = _skops().get_untrusted_types(data=unfitted)
        self._trusted = {*own, *_CONTAINERS, *trust}
        self._packages = {*_PACKAGES, *trust, *(name.partition(".")[0] for name in own)}
        self._packages -= {"builtins", "functools", "numpy"}
        self._loads(unfitted)  # It is better to fail now than after the fit.

    @property
    def has_probabilities(self) -> bool:
        return hasattr(self.estimator, "predict_proba")

    def fit(self, inputs: Tensor, targets: Tensor, seed: int, **options: Any) -> None:
        """Fit the estimator, with `seed` for each unset `random_state`, and go on with its stored copy."""
        estimator = self.estimator
        settings = estimator.get_params() if hasattr(estimator, "get_params") else {}
        unseeded = [key for key in settings if key.endswith("random_state") and settings[key] is None]
        if unseeded:
            estimator.set_params(**dict.fromkeys(unseeded, seed % 2**31))
        with _threads_of_torch():
            estimator.fit(as_rows(inputs), targets.numpy(), **options)
        self.set_extra_state(torch.frombuffer(bytearray(_dumps(estimator)), dtype=torch.uint8))

    def predict(self, inputs: Tensor) -> Tensor:
        predicted = torch.tensor(self._call("predict", inputs), device=inputs.device)
        return predicted.float() if self.classes is None else predicted.flatten().long()

    def forward(self, inputs: Tensor) -> Tensor:
        if self.classes is None:
            return self.predict(inputs)
        if self.has_probabilities:
            given = self._call("predict_proba", inputs)
            known = np.asarray(getattr(self.estimator, "classes_", range(given.shape[1])), np.int64)
            chances = torch.zeros(len(inputs), max(self.classes, known.max() + 1))
            chances[:, known] = torch.tensor(given, dtype=torch.float32)
        else:
            predicted = self.predict(inputs)
            chances = nn.functional.one_hot(predicted, max(self.classes, int(predicted.max()) + 1)).float()
        return chances.clamp(min=_LEAST_CHANCE).log().to(inputs.device)

    def get_extra_state(self) -> Tensor:
        return self._stored

    def set_extra_state(self, state: Tensor) -> None:
        if len(state):
            self.estimator, self._stored = self._loads(state.cpu().numpy().tobytes()), state.cpu()

    def _call(self, method: str, inputs: Tensor) -> NDArray[Any]:
        if not len(self._stored):
            raise UserError(
                "This estimator is not fitted. For a subclass of expcore.tasks.Estimator, set optimizer to "
                "null, and train to {steps: 1, monitor: null, loop: {target: expcore.tasks.fit}}."
            )
        with _threads_of_torch():
            return np.ascontiguousarray(getattr(self.estimator, method)(as_rows(inputs)))

    def _loads(self, stored: bytes) -> Any:
        """Load an estimator, unless it contains something that is not trusted."""
        names = _skops().get_untrusted_types(data=stored)
        if refused := [name for name in names if name not in self._trusted and not self._is_known(name)]:
            raise UserError(
                f"The stored estimator contains {listing(refused)}, and loading that could run any code. If "
                f"you trust it, set task.params.trust to [{', '.join(refused)}]."
            )
        try:
            return _skops().loads(stored, trusted=names)
        except (AttributeError, ImportError) as error:
            raise _unstorable(error) from error

    def _is_known(self, name: str) -> bool:
        """Tell whether `name` is a class that a trusted package defines, and does not only import."""
        kind = pkgutil.resolve_name(name) if name.partition(".")[0] in self._packages else None
        return inspect.isclass(kind) and kind.__module__.partition(".")[0] in self._packages


def as_rows(inputs: Tensor) -> NDArray[Any]:
    return inputs.detach().cpu().reshape(len(inputs), -1).numpy()


def _skops() -> Any:
    return import_module("skops.io")


def _threads_of_torch() -> Any:
    """Hold OpenMP and BLAS to train.threads in a `with` block, since their sums depend on the count."""
    return import_module("threadpoolctl").threadpool_limits(torch.get_num_threads())


def _dumps(estimator: Any) -> bytes:
    """Store an estimator so that equal ones have equal bytes. skops itself writes addresses and times."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(_skops().dumps(estimator)))
    except (TypeError, RecursionError) as error:
        raise _unstorable(error) from error
    ids: dict[object, int] = {}
    files: dict[str, str] = {}

    def renumbered(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(node.get("__loader__"), str) and "__id__" in node:
            # Whether two equal texts or numbers are one object is a matter of chance.
            same = node["content"] if node["__loader__"] == "JsonNode" else node["__id__"]
            node["__id__"] = ids.setdefault(same, len(ids) + 1)
            if name := node.get("file"):
                node["file"] = files.setdefault(name, f"{len(files)}.{name.rpartition('.')[2]}")
        return node

    schema, stored = json.loads(archive.read("schema.json"), object_hook=renumbered), io.BytesIO()
    with zipfile.ZipFile(stored, "w") as stable:
        stable.writestr(zipfile.ZipInfo("schema.json"), json.dumps(schema))
        for old, new in files.items():
            stable.writestr(zipfile.ZipInfo(new), archive.read(old))
    return stored.getvalue()


def _unstorable(error: Exception) -> UserError:
    return UserError(
        f"params.yaml: model: skops cannot store and load this estimator ({error}). Define its functions and "
        "classes at the top of a module, and keep only arrays and plain values in its attributes."
    )

"""Provides ready-made tasks over `(inputs, targets)` batches."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import IterableDataset

from expcore.data.datasets import Data
from expcore.data.loader import BatchReader, LoaderOptions, load_batches
from expcore.errors import UserError
from expcore.estimators import EstimatorModule, as_rows
from expcore.task import Loss, Task, evaluating

__all__ = ["Classification", "Estimator", "Regression", "fit"]

_MAX_CONFUSION_CLASSES = 1000  # The matrix grows with the square of the number of classes.
_PREDICTION_BATCH = 1024
_CONFIDENCE = "predicted_probability"  # A subclass may have a metric named confidence.


class _Supervised(Task):
    _kind: str

    def __init__(self, model: nn.Module, info: Mapping[str, Any] | None = None) -> None:
        super().__init__(model)
        self._given_info = info or {}
        self._info()

    def _info(self) -> Mapping[str, Any]:
        # A subclass with its own __init__ need not pass `info` on.
        info = self._given_info or (self.data.info if hasattr(self, "data") else {})
        kind = info.get("kind")
        if "label" in info and kind in ("classes", "numbers") and kind != self._kind:
            other = "Classification" if kind == "classes" else "Regression"
            raise UserError(
                f"{type(self).__name__} predicts {self._kind}, but the label {info['label']!r} was read as "
                f"{kind}. Set data.params.kind: {self._kind}, or task.target: expcore.tasks.{other}."
            )
        return info

    def _outputs(self, inputs: Tensor) -> Tensor:
        """Run the model in eval mode, a batch at a time, and return its outputs on the CPU."""
        device = next((parameter.device for parameter in self.parameters()), inputs.device)
        with evaluating(self, self.split), torch.no_grad():
            parts = inputs.split(_PREDICTION_BATCH)
            return torch.cat([torch.atleast_1d(self.forward(part.to(device))).cpu() for part in parts])


class Classification(_Supervised):
    """Minimises cross-entropy. The model gives a logit for each class, or a single logit for two classes.

    A target that equals `ignore_index`, such as padding, counts in neither the loss nor the metrics.
    """

    goals = {"loss": "min", "accuracy": "max", "f1": "max"}
    _kind = "classes"

    ignore_index: int | None = None

    def __init__(
        self, model: nn.Module, info: Mapping[str, Any] | None = None, ignore_index: int | None = None
    ) -> None:
        super().__init__(model, info)
        if ignore_index is not None:
            if type(ignore_index) is not int:
                raise UserError(
                    f"task.params.ignore_index is {ignore_index!r}. Give a whole number, or null."
                )
            self.ignore_index = ignore_index

    def loss(self, batch: Any) -> Loss:
        logits, targets = self._logits_and_targets(batch)
        if self.ignore_index is None or targets.is_floating_point():
            return _cross_entropy(logits, targets)
        total = _cross_entropy(logits, targets, ignore_index=self.ignore_index, reduction="sum")
        counted = (targets != self.ignore_index).sum()
        return {"loss": total / counted.clamp(min=1), "weight": counted}

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        names = self._info().get("classes") or ()
        logits, targets = self._logits_and_targets(batch)
        actual, width = targets.argmax(1) if targets.is_floating_point() else targets, logits.shape[1]
        ignored = None if targets.is_floating_point() else self.ignore_index
        kept = actual if ignored is None else actual.masked_fill(actual == ignored, 0)
        lowest, highest = int(kept.min()), max(int(kept.max()), len(names) - 1)
        if lowest < 0 or highest >= width:
            raise UserError(
                f"The model gives {width} logits, for classes 0 to {width - 1}, but the data has class "
                f"{lowest if lowest < 0 else highest}. Number the classes from 0, and give each an output. "
                "For padding, set task.params.ignore_index."
            )
        if type(self).loss is not Classification.loss:
            losses = super().evaluate(batch)
            if logits.ndim == 2:  # Its loss is the batch's mean, which cannot rank the mistakes.
                losses = {**losses, _CONFIDENCE: logits.softmax(1).amax(1)}
        elif ignored is None:
            losses = {"loss": functional.cross_entropy(logits, targets, reduction="none")}
        else:
            per_target = functional.cross_entropy(logits, targets, ignore_index=ignored, reduction="none")
            counted = (targets != ignored).reshape(len(targets), -1).sum(1)
            losses = {
                "loss": per_target.reshape(len(targets), -1).sum(1) / counted.clamp(min=1),
                "weight": counted,
            }
        predicted, classes = logits.argmax(1), torch.full((len(logits),), len(names) or width)
        if ignored is not None and actual.dim() > 1:  # Each batch may be padded to another length.
            predicted, actual = predicted.flatten(), actual.flatten()
        return {**losses, "predicted": predicted, "actual": actual, "classes": classes}

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, Any]:
        rest = dict(outputs)
        rest.pop(_CONFIDENCE, None)
        predicted, actual = rest.pop("predicted").flatten(), rest.pop("actual").flatten()
        if self.ignore_index is not None:
            predicted, actual = (labels[actual != self.ignore_index] for labels in (predicted, actual))
            if not len(actual):
                raise UserError(
                    f"Every target of the {self.split} split is the ignore_index, {self.ignore_index}."
                )
        size = max(int(rest.pop("classes").max()), int(predicted.max()) + 1)
        hits = actual[predicted == actual].bincount(minlength=size).double()
        occurrences = actual.bincount(minlength=size) + predicted.bincount(minlength=size)
        metrics = {
            **super().metrics(rest),
            "accuracy": hits.sum().item() / len(actual),
            # A class that is neither present nor predicted has no F1, and scikit-learn leaves it out too.
            "f1": (2 * hits / occurrences)[occurrences > 0].mean().item(),
        }
        if size <= _MAX_CONFUSION_CLASSES:
            metrics["confusion"] = (actual * size + predicted).bincount(minlength=size**2).view(size, size)
        return metrics

    def predict(self, inputs: Tensor) -> list[Any]:
        """Return each example's likeliest class: its name in `info["classes"]`, or else its number."""
        return self._named(_as_logits(self._outputs(inputs)).argmax(1).tolist())

    def _named(self, numbers: list[int]) -> list[Any]:
        names = self._info().get("classes") or ()
        return [names[number] if number < len(names) else number for number in numbers]

    def _logits_and_targets(self, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, targets = _pair(batch)
        logits = _as_logits(self.forward(inputs))
        if targets.dtype == torch.int64 and targets.ndim < logits.ndim:
            return logits, targets
        if targets.is_floating_point() and targets.shape == logits.shape:
            return logits, targets  # These are probabilities, as from mixup.
        if targets.is_floating_point() and (targets != targets.round()).any():
            self._info()
            raise UserError(
                f"{type(self).__name__} got targets with fractions. Give class numbers from 0, "
                "or set task.target: expcore.tasks.Regression."
            )
        return logits, (targets.squeeze(1) if targets.ndim == logits.ndim else targets).long()


class Regression(_Supervised):
    """Minimises the mean squared error.

    If the data's targets are `(value - info["target_mean"]) / info["target_scale"]`, the loss stays in
    those units, and the other metrics and `predict` are in the original units.
    """

    goals = {"loss": "min", "rmse": "min", "mae": "min", "r2": "max"}
    _kind = "numbers"

    def loss(self, batch: Any) -> Loss:
        return functional.mse_loss(*self._predictions_and_targets(batch))

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        self._info()
        predicted, actual = self._predictions_and_targets(batch)
        if type(self).loss is Regression.loss:
            squared = (predicted - actual).square().reshape(len(actual), -1)
            losses: Mapping[str, Any] = {"loss": squared.mean(1)}
        else:
            losses = super().evaluate(batch)
        return {**losses, "predicted": predicted, "actual": actual}

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, Any]:
        rest = dict(outputs)
        predicted, actual = (self._unscaled(rest.pop(name)) for name in ("predicted", "actual"))
        errors = (predicted - actual).reshape(len(actual), -1)
        squared = errors.square().mean(0)
        variance = actual.reshape(len(actual), -1).var(0, correction=0)
        # As in scikit-learn: several targets are averaged, and a constant one scores 1 if met, else 0.
        r2 = torch.where(variance > 0, 1 - squared / variance, (squared == 0).double())
        return {
            **super().metrics(rest),
            "rmse": squared.sqrt().mean().item(),
            "mae": errors.abs().mean().item(),
            "r2": r2.mean().item(),
        }

    def predict(self, inputs: Tensor) -> list[Any]:
        """Return each example's predicted value, in the target's own units."""
        values = self._unscaled(self._outputs(inputs))
        return (values.squeeze(1) if values.ndim == 2 else values).tolist()

    def _unscaled(self, values: Tensor) -> Tensor:
        info = self._info()
        scale = torch.tensor(info.get("target_scale", 1.0), dtype=torch.float64)
        return values.double() * scale + torch.tensor(info.get("target_mean", 0.0), dtype=torch.float64)

    def _predictions_and_targets(self, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, targets = _pair(batch)
        predicted = _upcast(self.forward(inputs))
        if predicted.shape != targets.shape:
            if predicted.squeeze().shape != targets.squeeze().shape:
                self._info()
                raise UserError(
                    f"The model's output has shape {list(predicted.shape)}, and the targets have "
                    f"{list(targets.shape)}. {type(self).__name__} needs one output for each target."
                )
            predicted = predicted.reshape(targets.shape)
        return predicted, targets.to(predicted.dtype)


class Estimator(Task):
    """Fits anything with `fit` and `predict`, and scores it as `Classification` or `Regression` would.

        task: {target: expcore.tasks.Estimator}
        model: {target: sklearn.ensemble.RandomForestClassifier}

    `kind` is "classes" or "numbers", where neither the data nor the estimator says which. `trust` names
    further classes, functions or packages that the stored estimator may contain.
    """

    model: EstimatorModule
    scored_as: Classification | Regression

    def __init__(
        self, model: Any, info: Mapping[str, Any], kind: str | None = None, trust: Sequence[str] = ()
    ) -> None:
        if not (hasattr(model, "fit") and hasattr(model, "predict")):
            raise UserError(
                f"params.yaml: model is a {type(model).__name__}, and an Estimator needs one with fit and "
                "predict, such as sklearn.ensemble.RandomForestClassifier."
            )
        if isinstance(trust, str):
            raise UserError(f"params.yaml: task.params.trust must be a list, such as [{trust}].")
        is_classifier = _kind_of(model, info, kind) == "classes"
        classes = max(len(info.get("classes") or ()), info.get("outputs", 2), 2) if is_classifier else None
        super().__init__(EstimatorModule(model, classes, trust))
        # As a submodule, it would put the estimator into the state dict twice.
        vars(self)["scored_as"] = (Classification if is_classifier else Regression)(self.model, info)
        self.goals = self.scored_as.goals

    @property
    def estimator(self) -> Any:
        return self.model.estimator

    def evaluate(self, batch: Any) -> Mapping[str, Any]:
        outputs = dict(self.scored_as.evaluate(batch))
        if self.model.classes and self.model.has_probabilities:  # It may have a threshold of its own.
            outputs["predicted"] = self.model.predict(batch[0])
        elif self.model.classes:
            del outputs["loss"]
        return outputs

    def metrics(self, outputs: Mapping[str, Tensor]) -> Mapping[str, Any]:
        return self.scored_as.metrics(outputs)

    def objectives(self) -> Any:
        return self(torch.empty(0))  # This raises the error that says which loop an estimator needs.

    def predict(self, inputs: Tensor) -> list[Any]:
        """Return each example's class, by its name if it has one, or its value in the target's own units."""
        if isinstance(self.scored_as, Regression):
            return self.scored_as.predict(inputs)
        return self.scored_as._named(self.model.predict(inputs).tolist())


def fit(run: Any, task: Estimator, data: Data, most: int | None = None) -> None:
    """Fit an `Estimator` in one step, as its train.loop. `expcore check` uses about `most` examples."""
    for _ in run.steps(1):
        inputs, targets = _all_examples(data.train, data, run.seed)
        rows = torch.arange(0, len(inputs), max(1, len(inputs) // (most or len(inputs))))
        if task.model.classes:
            targets = targets.flatten().long()
            lacking = ~torch.isin(targets, targets[rows])
            rows = torch.cat([rows, lacking.nonzero().flatten()]) if most else rows
        options: dict[str, Any] = {}
        if data.weights is not None:
            if "sample_weight" not in inspect.signature(task.estimator.fit).parameters:
                raise UserError(
                    f"The fit of {type(task.estimator).__name__} takes no sample_weight, so Data.weights "
                    "cannot apply. Remove them, or use another estimator."
                )
            weights = torch.as_tensor(data.weights, dtype=torch.float64)[rows]
            options["sample_weight"] = (weights / weights.mean()).numpy()
        if getattr(task.estimator, "early_stopping_rounds", None) and data.val is not None:
            held_out = _all_examples(data.val, data, run.seed)
            options |= {"eval_set": [(as_rows(held_out[0]), held_out[1].numpy())], "verbose": False}
        task.model.fit(*((inputs[rows], targets[rows]) if most else (inputs, targets)), run.seed, **options)


def _all_examples(split: Any, data: Data, seed: int) -> tuple[Tensor, Tensor]:
    if split is None or isinstance(split, IterableDataset):
        raise UserError("An Estimator is fitted on all examples at once. Give it a dataset with a length.")
    jobs = enumerate(torch.arange(len(split)).split(_PREDICTION_BATCH))
    reader = BatchReader(split, data.collate, seed, "data")
    batches = load_batches(reader, jobs, LoaderOptions(torch.device("cpu")))
    inputs, targets = zip(*(_pair(parts[0].batch) for parts in batches), strict=True)
    return torch.cat(inputs), torch.cat(targets)


def _kind_of(estimator: Any, info: Mapping[str, Any], given: str | None) -> str:
    """Decide between classes and numbers, on which the params, the data and the estimator must agree."""
    tags = estimator.__sklearn_tags__() if hasattr(estimator, "__sklearn_tags__") else None
    role = getattr(tags, "estimator_type", None) or getattr(estimator, "_estimator_type", None)
    said = {
        "task.params.kind": given,
        "the data": "classes" if info.get("classes") else "numbers" if "target_scale" in info else None,
        type(estimator).__name__: {"classifier": "classes", "regressor": "numbers"}.get(role or ""),
    }
    kinds = {kind: source for source, kind in said.items() if kind}
    if list(kinds) in (["classes"], ["numbers"]):
        return next(iter(kinds))
    found = ", and ".join(f"{source} says {kind}" for kind, source in kinds.items()) or "nothing says which"
    raise UserError(
        f"params.yaml: an Estimator predicts either classes or numbers, but {found}. Choose a model that "
        "fits the data, or set task.params.kind to classes or numbers."
    )


def supervised(task: Task) -> Classification | Regression | None:
    """Return the ready-made task by whose rules `task` is scored, if there is one."""
    rules = task.scored_as if isinstance(task, Estimator) else task
    return rules if isinstance(rules, Classification | Regression) else None


def class_probabilities(task: Classification, inputs: Tensor) -> Tensor:
    return _as_logits(task._outputs(inputs)).softmax(1)


def example_columns(task: Task, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns of the saved examples: the outputs, after those that these tasks add."""
    if (rules := supervised(task)) is None or not outputs.keys() >= {"predicted", "actual"}:
        return dict(outputs)
    target, prediction = outputs["actual"], outputs["predicted"]
    if isinstance(rules, Regression):
        return {"target": rules._unscaled(target), "prediction": rules._unscaled(prediction), **outputs}
    rest = dict(outputs)
    added = {"target": target, "prediction": prediction, "accuracy": (target == prediction).long()}
    return added | ({"confidence": rest.pop(_CONFIDENCE)} if _CONFIDENCE in rest else {}) | rest


def _pair(batch: Any) -> tuple[Any, Tensor]:
    if isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], Tensor):
        return batch[0], batch[1]
    raise UserError(
        "Classification and Regression need examples that are (inputs, target) pairs, with numbers as "
        "targets. Return such pairs from the dataset, or subclass expcore.Task and write your own loss."
    )


def _cross_entropy(logits: Tensor, targets: Tensor, **options: Any) -> Tensor:
    """Compute `cross_entropy` over flat rows. CUDA sums a sequence's or a mask's in no fixed order."""
    if logits.ndim == 2 or targets.shape != logits.shape[:1] + logits.shape[2:]:
        return functional.cross_entropy(logits, targets, **options)
    rows = logits.log_softmax(1).movedim(1, -1).flatten(0, -2)
    return functional.nll_loss(rows, targets.flatten(), **options)


def _upcast(outputs: Tensor) -> Tensor:
    # bf16 keeps three digits, too few for a loss or for the targets that are compared with it.
    return outputs.float() if outputs.dtype.itemsize < 4 else outputs


def _as_logits(outputs: Tensor) -> Tensor:
    logits = _upcast(outputs)
    if logits.ndim < 2:
        logits = logits.reshape(-1, 1)
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

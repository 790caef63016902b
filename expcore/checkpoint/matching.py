"""Loads weights into a module whose keys or shapes may differ, as after wrapping, pruning or quantization."""

import copy
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from expcore.checkpoint.weights import (
    PRUNED_ON_LOAD,
    WRAPPERS,
    bare_name,
    filled_in,
    half_parameters,
    is_digest,
    plain_names,
    plain_parameters,
    upcast,
)
from expcore.diagnostics import is_profiler_key
from expcore.errors import UserError, listing
from expcore.task import Task

# Pruning, weight_norm, spectral_norm and parametrize each store a weight under keys of their own.
_REPARAMETRIZED = re.compile(r"(.*)parametrizations\.(\w+)\.original\d*|(.+)_(?:orig|v)")


@dataclass(frozen=True)
class Fit:
    """Lists how weights match a module. `unexpected` has the weights' keys, and the rest have plain names."""

    loaded: tuple[str, ...]
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    mismatched: tuple[str, ...]

    def faults(self, most: int = 5) -> str:
        """Describe each kind of mismatch with up to `most` names, or return "" if everything fits."""
        kinds = {"Missing": self.missing, "Left over": self.unexpected, "Of another shape": self.mismatched}
        return " ".join(f"{kind}: {listing(names, most)}." for kind, names in kinds.items() if names)

    def parametrization_hint(self) -> str:
        """Say what to do if a weight is pruned or parametrized on only one side, or else return ""."""
        missing, unexpected = ({bare_name(key) for key in keys} for keys in (self.missing, self.unexpected))
        if names := _base_names(unexpected) & missing:
            return (
                f"The saved model had a parametrization on {listing(sorted(names))}. Register it when the "
                "model is built, with a buffer to switch it on if it should start later in training."
            )
        if names := _base_names(missing) & unexpected:
            return (
                f"This model prunes or parametrizes {listing(sorted(names))}, and the saved one did not. "
                "Load the weights before you apply that, or keep it applied until training ends."
            )
        return ""


def _base_names(keys: set[str]) -> set[str]:
    return {"".join(match.groups("")) for key in keys if (match := _REPARAMETRIZED.fullmatch(key))}


def compare_weights(module: nn.Module, weights: Mapping[str, Any]) -> Fit:
    """Report what `load_weights` would find, without changing the module."""
    return _match_weights(module, weights)[0]


def load_weights(module: nn.Module, weights: Mapping[str, Any], *, strict: bool = True, source: str) -> Fit:
    """Copy `weights` into `module`, whichever of them is wrapped. `source` names them in messages.

    A tied weight needs only one of its names; a second name with other values is left over. BatchNorm's
    count of batches may be absent, as it is from old files. Other shapes and keys load if the module's own
    `load_state_dict` takes them. A pruned weight prunes its layer. Nothing changes unless the checks pass.
    A task that was built in 16 bits and trained in float32 is upcast first, as training did.
    """
    halves = half_parameters(plain_parameters(module)) if strict and isinstance(module, Task) else []
    if any(getattr(weights.get(name), "dtype", None) == torch.float32 for name in halves):
        upcast(module)
    fit, values = _match_weights(module, weights)
    kind, fix = type(module).__name__, fit.parametrization_hint()
    if not fit.loaded and (fit.missing or fit.mismatched):
        fix = fix or "Use weights of this model."
        raise UserError(f"Nothing in {source} fits {kind}. {fit.faults()} {fix}")
    if strict and fit.faults():
        fix = fix or "Use the model that it was saved from."
        raise UserError(f"{source} does not fit {kind}. {fit.faults()} {fix}")
    _load_state(module, values)
    return fit


def _match_weights(module: nn.Module, weights: Mapping[str, Any]) -> tuple[Fit, dict[str, Any]]:
    """Return the fit, and the values to load under the module's own keys."""
    state = module.state_dict(keep_vars=True)
    names = plain_names(module, state)
    offered = [key for key in weights if not is_profiler_key(key)]
    matches = _match_keys(names, offered)
    digests = {
        key: weights[matches[name]]
        for key, name in names.items()
        if name in matches and is_digest(weights[matches[name]])
    }
    weights = {**weights, **{matches[names[key]]: own for key, own in filled_in(digests, state).items()}}
    layers = dict(module.named_modules(remove_duplicate=False))
    values: dict[str, Any] = {}
    given: dict[int, Tensor] = {}
    mismatched, absent = [], []
    doubtful: dict[str, str] = {}  # These may still load: each of the module's keys maps to the weights' key.
    for key, name in names.items():
        own, (layer, _, last) = state[key], key.rpartition(".")
        if name not in matches:
            if last != "num_batches_tracked":
                absent.append(key)
            continue
        value = weights[matches[name]]
        if last == "_extra_state" or not isinstance(own, Tensor):
            values[key] = value
        elif not _same_shape(own, value, layers.get(layer)):
            mismatched.append(key)
            if not is_lazy(own) and own.layout == getattr(value, "layout", None):
                doubtful[key] = matches[name]
        elif _same_values(given.setdefault(id(own), value), value):
            values[key] = value
        else:
            del matches[name]
    absent = [key for key in absent if id(state[key]) not in given]
    used = set(matches.values())
    spare = _own_keys(module, [key for key in offered if key not in used])
    doubtful |= {own: key for own, key in spare.items() if own not in state}
    extra = {own: weights[key] for own, key in doubtful.items()}
    if (extra or absent) and (trial := _try_loading(module, values | extra)):
        taken, missed = trial
        values |= {key: value for key, value in extra.items() if key in taken}
        used |= {key for own, key in doubtful.items() if own in taken}
        absent = [key for key in absent if key in missed]
    return Fit(
        loaded=tuple(plain_names(module, values).values()),
        missing=tuple(names[key] for key in absent),
        unexpected=tuple(key for key in offered if key not in used),
        mismatched=tuple(names[key] for key in mismatched if key not in values),
    ), values


def _own_keys(module: nn.Module, keys: list[str]) -> dict[str, str]:
    """Respell keys that the module lacks with the module's wrappers. Map each new spelling to its key."""
    paths = {f"{name}.".lstrip("."): None for name, _ in module.named_modules(remove_duplicate=False)}
    wrapped = {plain: path for path, plain in plain_names(module, paths).items()}
    spellings = {}
    for key in keys:
        last = key.rpartition(".")[2]
        path = key.removesuffix(last)
        spellings[wrapped.get(path, wrapped.get(bare_name(path), path)) + last] = key
    return spellings


def _match_keys(names: Mapping[str, str], keys: list[str]) -> dict[str, str]:
    """Map each plain name to the key of its value in the weights."""
    wanted = set(names.values())
    # A wrapper around the whole must come off every key at once, or a child named `module` takes its place.
    spellings = [keys]
    while keys and all(key.partition(".")[0] in WRAPPERS for key in spellings[-1]):
        spellings.append([key.partition(".")[2] for key in spellings[-1]])
    spellings.append([names.get(key, key) for key in keys])
    best = max(spellings, key=lambda spelling: len(wanted.intersection(spelling)))
    matches = {name: key for name, key in zip(best, keys, strict=True) if name in wanted}
    used = set(matches.values())
    spare = defaultdict(list)
    for key in sorted(keys, key=len):
        if key not in used:
            spare[bare_name(key)].append(key)
    for name in sorted(wanted - matches.keys(), key=lambda name: (-len(name), name)):
        alike = spare[bare_name(name)]
        if found := next((key for key in alike if _is_subsequence(name, key)), None):
            matches[name] = found
            alike.remove(found)
    return matches


def _is_subsequence(name: str, key: str) -> bool:
    parts = iter(key.split("."))
    return all(part in parts for part in name.split("."))


def _same_shape(own: Tensor, value: Any, layer: nn.Module | None) -> bool:
    if not isinstance(value, Tensor):
        return False
    if is_lazy(value):
        return is_lazy(own)
    if not is_lazy(own):
        return own.layout == value.layout and own.shape == value.shape
    # torch gives a lazy layer any shape that it is offered, though the layer knows its width.
    if isinstance(layer, nn.LazyLinear):
        return value.shape[:1] == (layer.out_features,)
    if isinstance(layer, nn.LazyConv1d | nn.LazyConv2d | nn.LazyConv3d):
        return value.shape[:1] == (layer.out_channels,)
    return True


def _same_values(first: Tensor, second: Tensor) -> bool:
    if first is second or is_lazy(first) or first.layout != torch.strided:
        return True
    second = second.to(first)
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _load_state(module: nn.Module, values: Mapping[str, Any]) -> Any:
    """Call `load_state_dict` without `strict`, after pruning each parameter that was saved as pruned."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    masked = [key.removesuffix("_mask") for key in values if key.endswith("_mask")]
    pruned = []
    for key in masked:
        if key in parameters and key not in values and f"{key}_orig" in values:
            path, _, name = key.rpartition(".")
            layer = module.get_submodule(path)
            _prune_in_place(layer, name)
            pruned.append((layer, name))
    # The module's own dict carries each layer's version, without which a layer assumes its oldest format.
    state = module.state_dict()
    state.clear()
    state.update(values)
    result = module.load_state_dict(state, strict=False)
    for layer, name in pruned:  # torch would update this attribute only at the next forward pass
        setattr(layer, name, (getattr(layer, f"{name}_orig") * getattr(layer, f"{name}_mask")).detach())
    return result


def _try_loading(module: nn.Module, values: Mapping[str, Any]) -> tuple[set[str], set[str]] | None:
    """Try `_load_state` on a copy. Return the keys that it takes and those it misses, or None if it fails.

    Only a trial can tell, because a layer may resize its buffers or rename keys as it loads.
    """
    # Copying and loading run the user's code, which may raise anything.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        trial = _hollow_copy(module)
        with suppress(RuntimeError):  # torch reports wrong shapes only after every layer has had its turn
            _load_state(trial, values)
        shapes = {key: tensor.shape for key, tensor in trial.state_dict().items() if _has_shape(key, tensor)}
        fitting = {
            key: value
            for key, value in values.items()
            if key not in shapes or shapes[key] == getattr(value, "shape", None)
        }
        result = _load_state(_hollow_copy(module), fitting)
        return fitting.keys() - set(result.unexpected_keys), set(result.missing_keys)
    return None


def _prune_in_place(layer: nn.Module, name: str) -> None:
    """Add a mask of ones to a parameter, keeping its position, by which an optimizer's state finds it."""
    order = [f"{name}_orig" if key == name else key for key in layer._parameters]
    setattr(getattr(layer, name), PRUNED_ON_LOAD, True)
    prune.identity(layer, name)
    for key in order:
        layer._parameters[key] = layer._parameters.pop(key)


def _has_shape(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not is_lazy(value) and not key.endswith("_extra_state")


def _hollow_copy(module: nn.Module) -> nn.Module:
    """Copy `module` with its parameters on the meta device, where they take no memory."""
    memo: dict[int, Any] = {
        id(parameter): nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        for parameter in module.parameters()
        if not is_lazy(parameter)
    }
    for layer in reversed(list(module.modules())):
        # deepcopy refuses a tensor that has a graph, such as the weight that pruning computes.
        for value in [*vars(layer).values(), *layer.buffers(recurse=False)]:
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = torch.empty_like(value, device="meta")
        if isinstance(layer, DistributedDataParallel):  # a copy of it would wait for the other ranks
            memo[id(layer)] = nn.ModuleDict({"module": copy.deepcopy(layer.module, memo)})
    return copy.deepcopy(module, memo)

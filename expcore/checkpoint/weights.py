"""Saves and loads a module's weights, under names that no wrapper changes."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from expcore.checkpoint.adapting import dry_run, load_state, name_as_built
from expcore.checkpoint.master_weights import upcast, were_upcast
from expcore.checkpoint.tensor_bytes import checksum, raw_bytes
from expcore.checkpoint.unchanged import filled_in, is_digest
from expcore.errors import UserError, listing
from expcore.task import Task
from expcore.util.atomic import replacing

_COMPILED = "_orig_mod"
_WRAPPERS = ("module", _COMPILED)
_THOP_KEYS = ("total_ops", "total_params")  # The thop profiler leaves these buffers behind.
_EXTRA_STATE = "expcore.extra_state"
# Pruning, weight_norm, spectral_norm and parametrize each store a weight under keys of their own.
_REPARAMETRIZED = re.compile(r"(.*)parametrizations\.(\w+)\.original\d*|(.+)_(?:orig|v)")
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"U{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Fit:
    """Says how weights match a module. `unexpected` holds the weights' keys; the rest are plain names."""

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


def plain_names(module: nn.Module) -> dict[str, str]:
    """Map each state-dict key to its name without DataParallel, DDP or compile. Skip profiler keys."""
    return _plain_names(module, module.state_dict())


def plain_state(module: nn.Module) -> dict[str, Any]:
    """Return the state dict under its plain names. The tensors are the module's own, not copies."""
    state = module.state_dict()
    return {name: state[key] for key, name in _plain_names(module, state).items()}


def plain_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return each parameter once, under the plain name that it was built with."""
    parameters = dict(module.named_parameters())
    names = _plain_names(module, parameters)
    return {name_as_built(name, parameters[key]): parameters[key] for key, name in names.items()}


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the buffers in the state dict. The others may be caches, of another size on each rank."""
    saved = module.state_dict().keys()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved and not is_lazy(buffer)}


def bare_name(key: str) -> str:
    """Strip every part that a wrapper could have added to `key`, when the module is not at hand."""
    *path, last = key.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), last])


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
    if strict and isinstance(module, Task) and were_upcast(plain_parameters(module), weights):
        upcast(module)
    fit, values = _match_weights(module, weights)
    kind, fix = type(module).__name__, fit.parametrization_hint()
    if not fit.loaded and (fit.missing or fit.mismatched):
        fix = fix or "Use weights of this model."
        raise UserError(f"Nothing in {source} fits {kind}. {fit.faults()} {fix}")
    if strict and fit.faults():
        fix = fix or "Use the model that it was saved from."
        raise UserError(f"{source} does not fit {kind}. {fit.faults()} {fix}")
    load_state(module, values)
    return fit


def _plain_names(module: nn.Module, state: Mapping[str, Any]) -> dict[str, str]:
    parallel = {
        name
        for name, each in module.named_modules(remove_duplicate=False)
        if isinstance(each, nn.DataParallel | DistributedDataParallel)
    }
    names = {}
    for key in state:
        *path, last = key.split(".")
        kept = [
            part
            for depth, part in enumerate(path)
            if part != _COMPILED and not (part == "module" and ".".join(path[:depth]) in parallel)
        ]
        if last not in _THOP_KEYS:
            names[key] = ".".join([*kept, last])
    return names


def _match_weights(module: nn.Module, weights: Mapping[str, Any]) -> tuple[Fit, dict[str, Any]]:
    """Return the fit, and the values to load under the module's own keys."""
    state = module.state_dict(keep_vars=True)
    names = _plain_names(module, state)
    offered = [key for key in weights if key.rpartition(".")[2] not in _THOP_KEYS]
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
    if (extra or absent) and (trial := dry_run(module, values | extra)):
        taken, missed = trial
        values |= {key: value for key, value in extra.items() if key in taken}
        used |= {key for own, key in doubtful.items() if own in taken}
        absent = [key for key in absent if key in missed]
    return Fit(
        loaded=tuple(_plain_names(module, values).values()),
        missing=tuple(names[key] for key in absent),
        unexpected=tuple(key for key in offered if key not in used),
        mismatched=tuple(names[key] for key in mismatched if key not in values),
    ), values


def _own_keys(module: nn.Module, keys: list[str]) -> dict[str, str]:
    """Respell keys that the module lacks with the module's wrappers. Map each new spelling to its key."""
    paths = {f"{name}.".lstrip("."): None for name, _ in module.named_modules(remove_duplicate=False)}
    wrapped = {plain: path for path, plain in _plain_names(module, paths).items()}
    spellings = {}
    for key in keys:
        last = key.rpartition(".")[2]
        path = key.removesuffix(last)
        spellings[wrapped.get(path, wrapped.get(bare_name(path), path)) + last] = key
    return spellings


def _match_keys(names: Mapping[str, str], keys: list[str]) -> dict[str, str]:
    """Map each plain name to the key that holds its value."""
    wanted = set(names.values())
    # A wrapper around the whole must come off every key at once, or a child named `module` takes its place.
    spellings = [keys]
    while keys and all(key.partition(".")[0] in _WRAPPERS for key in spellings[-1]):
        spellings.append([key.partition(".")[2] for key in spellings[-1]])
    spellings.append([names.get(key, key) for key in keys])
    best = max(spellings, key=lambda each: len(wanted.intersection(each)))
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


def require_savable(state: Mapping[str, Any], path: str | Path) -> None:
    for name, value in state.items():
        if problem := _unsavable(value):
            raise UserError(f"Cannot save {name} in {path}: {problem}")


def save_weights(path: str | Path, state: Mapping[str, Any]) -> None:
    """Write a safetensors file, whole or not at all. Equal values give equal bytes."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    extra = {name: state[name] for name in sorted(state.keys() - tensors.keys())}
    require_savable(state, path)
    header: dict[str, Any] = {"__metadata__": {_EXTRA_STATE: json.dumps(extra)}} if extra else {}
    # The widest dtypes go first, so that every tensor is aligned.
    order = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    end = 0
    for name in order:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    # safetensors' writer refuses tied tensors, and copies all of a GPU's at once. This copies one at a time.
    with replacing(Path(path)) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            file.write(raw_bytes(tensors[name]))


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: checksum(tensor) for name, tensor in tensors.items()}


def read_weights(path: str | Path) -> dict[str, Any]:
    """Read the state in a safetensors file onto the CPU."""
    try:
        # safetensors reports every file that it cannot open as absent.
        Path(path).open("rb").close()
        with safe_open(path, framework="pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name) for name in names}
        return {**tensors, **json.loads(metadata.get(_EXTRA_STATE, "{}"))}
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (SafetensorError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged or is not safetensors ({error}). Get a whole copy.") from error


def _unsavable(value: Any) -> str | None:
    if isinstance(value, torch.dtype) or (isinstance(value, Tensor) and value.is_quantized):
        return (
            "safetensors holds no converted quantized layers. Train the float model, with prepare_qat if "
            "you wish, and convert a copy in Task.artifacts or after expcore.load."
        )
    if not isinstance(value, Tensor):
        if _survives_json(value):
            return None
        return (
            "JSON would change it. Have get_extra_state return one tensor, "
            "or only text, finite numbers, None, lists and dicts with text keys."
        )
    if is_lazy(value) or value.is_meta:
        return "it has no values yet. Run a batch through its layer first, or remove the layer."
    if value.layout != torch.strided:
        return "safetensors holds no sparse tensors. Make it dense, or a buffer with persistent=False."
    if value.dtype not in _DTYPES:
        return f"safetensors holds no {value.dtype}. Keep it in another type."
    return None


def _survives_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _survives_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_survives_json, value))
    return value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))

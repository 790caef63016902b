"""Starts a module from earlier weights, reading other tools' checkpoints without running their code."""

import logging
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from expcore.checkpoint.matching import Fit, compare_weights, load_weights
from expcore.checkpoint.store import read_checkpoint
from expcore.checkpoint.weights import (
    bare_name,
    identity_of,
    is_digest,
    plain_names,
    plain_state,
    read_weights,
)
from expcore.errors import UserError, listing, suggestion
from expcore.util.layout import SHARDS, WEIGHTS, last_checkpoint, saved_checkpoints

_Weights = dict[str, Any]

_MODEL_KEYS = ("task", "state_dict", "model_state_dict", "model")
_ZIP, _PICKLE = b"PK", b"\x80"
_SKIPPED_GLOBALS = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
)

_MOST_LISTED = 50


@dataclass(frozen=True)
class _Candidate:
    """One state dict found in a checkpoint, with the names of the other networks there."""

    weights: _Weights
    skipped: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Match:
    target: nn.Module
    prefix: str
    """The target's path in the module: "model." or empty."""
    candidate: _Candidate
    kept: _Weights
    fit: Fit


def warm_start(
    module: nn.Module,
    path: str | Path,
    *,
    part: str | None = None,
    exclude: str | Iterable[str] = (),
    partial: bool = False,
    ema: bool = False,
    trust: bool = False,
) -> Fit:
    """Load weights into `module` or its `model`, whichever the keys fit, and return how they fitted.

    `path` is a safetensors file, a run's folder or checkpoint, or a file from `torch.save`: a state dict,
    `{epoch, state_dict, optimizer}`, `{step, model, ema, opt}`, or networks named as the module's children.
    A run's folder gives its selected weights (the EMA ones where EMA was on), or else its latest checkpoint.
    Optimizers and step counts are not loaded. Loading nothing is an error, and an error changes nothing.

    part: an entry of the file's dict, or a dotted prefix of its keys, which is taken off.
    exclude: glob patterns, such as "head.*", for weights that keep the values they have.
    partial: load what fits, and log what is missing, left over or of another shape.
    ema: take the averaged weights.
    trust: allow pickled objects, such as whole modules. Loading them can run any code.
    """
    file, content, ema = _open(Path(path).expanduser(), ema=ema, trust=trust)
    return start_from(module, content, str(file), part, exclude, partial, ema)


def start_from(
    module: nn.Module,
    content: Any,
    file: str,
    part: str | None,
    exclude: str | Iterable[str],
    partial: bool,
    ema: bool = False,
) -> Fit:
    """Load weights from a file's `content`, with the options of `warm_start`. `file` names it in messages."""
    patterns = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    found = _find_candidates(content, part=part, ema=ema, source=file)
    match = max(_matches(module, found, patterns), key=_match_score)
    _require_read(match.kept, file)
    _check_patterns(patterns, match, file)
    fit, name = match.fit, type(module).__name__ + (".model" if match.prefix else "")
    if not fit.loaded:
        problem = f"Nothing in {file} would be loaded into {name}. {fit.faults()}".strip()
        raise UserError(f"{problem} Check the model, `part` and `exclude`.")
    if fit.faults() and not partial:
        fix = "Pick a `part`, `exclude` those keys, or set `partial: true` to load what fits."
        raise UserError(f"{file} does not fit {name}. {fit.faults()} {fit.parametrization_hint() or fix}")
    load_weights(match.target, match.kept, strict=False, source=file)
    _report(module, match, name, file)
    return fit


def _open(path: Path, *, ema: bool, trust: bool) -> tuple[Path, Any, bool]:
    """Return the file, its content, and whether the EMA weights are still to be picked out of it."""
    if path.is_dir() and path.suffix != SHARDS:
        selected, last = path / WEIGHTS, last_checkpoint(path)
        if selected.is_file():
            if ema and last.exists() and "ema" not in _content(last, trust):
                raise UserError(f"{path} was trained without EMA. Leave out `ema`.")
            return selected, _content(selected, trust), False
        saved = [last] if last.exists() else saved_checkpoints(path)
        if not saved:
            raise UserError(f"{path} has no model.safetensors and no checkpoint. Name a file of weights.")
        path = saved[-1]
    return path, _content(path, trust), ema


def _content(path: Path, trust: bool) -> Any:
    """Read a safetensors file, a run's checkpoint or another file from `torch.save` onto the CPU."""
    if path.suffix == SHARDS:
        return read_checkpoint(path)["states"]
    try:
        with path.open("rb") as file:
            start = file.read(9)
            file.seek(0)
            if start[8:] == b"{":
                return read_weights(path)
            if not start.startswith((_ZIP, _PICKLE)):
                raise UserError(f"{path} is neither safetensors nor from torch.save. Give a file of weights.")
            content = _unpickle(file, path, trust)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    if not (isinstance(content, Mapping) and {"format", "states", "shared"} <= content.keys()):
        return content
    del content  # Keeping it during the second read would double the memory.
    return read_checkpoint(path)["states"]


def _matches(module: nn.Module, found: list[_Candidate], patterns: tuple[str, ...]) -> Iterator[_Match]:
    while isinstance(module, nn.DataParallel | DistributedDataParallel):
        module = module.module
    targets = {"": module}
    if isinstance(model := getattr(module, "model", None), nn.Module):
        targets["model."] = model
    else:
        # A task's weights also fit its bare model.
        bare = [
            replace(candidate, weights=kept)
            for candidate in found
            if len(kept := _under(candidate.weights, "model")) == len(candidate.weights)
        ]
        found = found + bare
    for prefix, target in targets.items():
        for candidate in found:
            weights = candidate.weights
            kept = {key: weights[key] for key in weights if not _is_excluded(prefix, key, patterns)}
            fit = compare_weights(target, kept)
            missing = tuple(name for name in fit.missing if not _is_excluded(prefix, name, patterns))
            yield _Match(target, prefix, candidate, kept, replace(fit, missing=missing))


def _match_score(match: _Match) -> tuple[int, int]:
    fit = match.fit
    return len(fit.loaded) + len(fit.mismatched), -len(fit.missing) - len(fit.unexpected)


def _is_excluded(prefix: str, key: str, patterns: Iterable[str]) -> bool:
    """Say whether a pattern names the key or a layer above it, as the file, task or model spells it."""
    bare = bare_name(key)
    spellings = {key, bare, prefix + bare, bare.removeprefix("model.")}
    spellings |= {re.sub("_(orig|mask)$", "", spelling) for spelling in spellings}  # Pruning adds these.
    globs = [pattern + end for pattern in patterns for end in ("", ".*")]
    return any(fnmatchcase(spelling, glob) for glob in globs for spelling in spellings)


def _check_patterns(patterns: tuple[str, ...], match: _Match, file: str) -> None:
    keys = dict.fromkeys([*match.candidate.weights, *plain_names(match.target).values()])
    for pattern in patterns:
        if not any(_is_excluded(match.prefix, key, [pattern]) for key in keys):
            hint = suggestion(pattern, keys)
            raise UserError(f"`exclude` has {pattern!r}, which names nothing in {file}.{hint}")


def _report(module: nn.Module, match: _Match, name: str, file: str) -> None:
    log = logging.getLogger("expcore")
    log.info("Started %s from %d weights in %s.", name, len(match.fit.loaded), file)
    if faults := match.fit.faults(_MOST_LISTED):
        log.warning("%s fits only in part. %s", file, faults)
    if skipped := match.candidate.skipped:
        log.warning("%s also contains networks that were not loaded: %s.", file, listing(skipped))
    outside = [key for key in plain_names(module).values() if not key.startswith(match.prefix)]
    if outside:
        log.warning("These lie outside the model, and keep their values: %s.", listing(outside, _MOST_LISTED))


class _Placeholder:
    """Replaces the settings and scores that are often pickled beside weights, so they are never built."""

    def __init__(self, *args: object) -> None:
        """Ignore the constructor's arguments."""

    def __setstate__(self, state: object) -> None:
        """Ignore the pickled state."""


def _require_read(value: Any, path: str) -> None:
    """Refuse weights that contain a placeholder, since only a trusted load would build that object."""
    if isinstance(value, _Placeholder):
        raise _refusal(path, "NumPy or other Python objects among its weights")
    if isinstance(value, Mapping | list | tuple | set):
        for item in value.items() if isinstance(value, Mapping) else value:
            _require_read(item, path)


def _unpickle(file: BinaryIO, path: Path, trust: bool) -> Any:
    with torch.serialization.safe_globals([(_Placeholder, name) for name in _SKIPPED_GLOBALS]):
        try:
            # Given a path, torch.load would pick a reader by its suffix.
            return torch.load(file, map_location="cpu", weights_only=not trust)
        except Exception as error:  # A damaged pickle can raise anything.
            if trust and isinstance(error, ImportError | AttributeError):
                raise UserError(
                    f"{path} contains a class that cannot be found: {error}. "
                    "Make it importable under its old name."
                ) from error
            if not trust and (isinstance(error, pickle.UnpicklingError) or _is_torchscript(path)):
                raise _refusal(path, _unsafe_content(path)) from error
            raise UserError(f"{path} is damaged or is not from torch.save. Get a whole copy.") from error


def _is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.partition("/")[2] == "constants.pkl" for name in archive.namelist())
    return False


def _unsafe_content(path: Path) -> str:
    with suppress(Exception):  # torch cannot list TorchScript, its old format, or a newer pickle protocol
        return f"a pickled {min(torch.serialization.get_unsafe_globals_in_checkpoint(path))}"
    return "pickled objects"


def _refusal(path: Path | str, what: str) -> UserError:
    return UserError(
        f"{path} contains {what}, and loading it can run any code. If you trust its maker, set `trust: true`."
    )


def _find_candidates(content: Any, *, part: str | None, ema: bool, source: str) -> list[_Candidate]:
    """List the state dicts in `content` that could be the wanted one. The best fit is chosen later."""
    if part and isinstance(content, Mapping) and part.partition(".")[0] == "ema" and "ema" in content:
        rest = part.partition(".")[2]
        if rest.partition(".")[0] not in ("ema_model", "online_model"):
            part, ema = rest, True
    # EMA weights lie beside the entry that they average, so the descent stops at their level.
    while part and isinstance(content, Mapping) and not (ema and "ema" in content):
        entry, _, rest = (part, "", "") if part in content else part.partition(".")
        if not isinstance(content.get(entry), Mapping | nn.Module):
            break
        content, part = content[entry], rest
    found = _ema_candidates(content, source) if ema else _candidates(content)
    if not found:
        is_dict = isinstance(content, Mapping)
        entries = f"the entries {listing(content, 10)}" if is_dict else type(content).__name__
        raise UserError(f"{source} contains no weights, but {entries}. Name their entry with `part`.")
    if not part:
        return found
    picked = [replace(whole, weights=kept) for whole in found if (kept := _under(whole.weights, part))]
    if not picked:
        known = {key.rsplit(".", up)[0] for whole in found for key in whole.weights for up in range(1, 4)}
        raise UserError(f"{source} has no part {part!r}.{suggestion(part, sorted(known))}")
    return picked


def _under(weights: _Weights, prefix: str) -> _Weights:
    """Select the weights under the dotted `prefix`, ignoring wrappers, and strip it from their keys."""
    kept = {}
    for key, value in weights.items():
        parts = key.split(".")
        for depth in range(1, len(parts)):
            start = ".".join(parts[:depth]) + "."
            if prefix + "." in (start, bare_name(start)):
                kept[key.removeprefix(start)] = value
                break
    return kept


def _candidates(content: Any) -> list[_Candidate]:
    if (whole := _state_dict(content)) is not None:
        online = _under(whole, "online_model") if "initted" in whole else {}
        return [_Candidate(weights) for weights in (online, whole) if weights]
    if not isinstance(content, Mapping):
        return []
    networks = {
        str(name): state for name, value in content.items() if name != "ema" and (state := _state_dict(value))
    }
    loose = {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    if not networks:
        return [_Candidate({str(name): value for name, value in content.items()})] if loose else []
    joined = {f"{name}.{key}": value for name, state in networks.items() for key, value in state.items()}
    alone = [name for name in networks if name in _MODEL_KEYS or len(networks) == 1]
    found = [
        _Candidate(networks[name], tuple(other for other in networks if other != name)) for name in alone
    ]
    return [*found, _Candidate(joined), *([_Candidate({**joined, **loose})] if loose else [])]


def _ema_candidates(content: Any, source: str) -> list[_Candidate]:
    average = _state_dict(content.get("ema")) if isinstance(content, Mapping) else None
    if whole := _under(average or _state_dict(content) or {}, "ema_model"):
        return [_Candidate(whole)]
    if not average:
        raise UserError(
            f"{source} contains no separate EMA weights. Leave out `ema`, or name them with `part`."
        )
    # torch's AveragedModel keeps its count among the weights.
    average.pop("n_averaged", None)
    candidates = []
    for candidate in _candidates(content):
        # The average of a weight that was pruned in mid-run still has the weight's first name.
        renamed = {
            key if key in candidate.weights else f"{key}_orig": value for key, value in average.items()
        }
        if renamed.keys() <= candidate.weights.keys():
            candidates.append(replace(candidate, weights=_overlay(candidate.weights, renamed)))
    return candidates or [_Candidate(average)]


def _overlay(weights: _Weights, average: _Weights) -> _Weights:
    """Replace weights by their EMA, which lacks buffers, frozen weights and a tied weight's other names."""
    by_identity = {identity_of(weights[key]): value for key, value in average.items()}
    return {
        key: average.get(key, by_identity.get(identity_of(value), value)) for key, value in weights.items()
    }


def _state_dict(value: Any) -> _Weights | None:
    """Return the state dict if `value` is a module or a state dict. An optimizer's state is neither."""
    if isinstance(value, nn.Module):
        return plain_state(value)
    if isinstance(value, Mapping) and value and all(_is_weight(key, item) for key, item in value.items()):
        return dict(value)
    return None


def _is_weight(key: object, value: object) -> bool:
    return isinstance(key, str) and (
        isinstance(value, Tensor) or is_digest(value) or key.endswith("_extra_state")
    )

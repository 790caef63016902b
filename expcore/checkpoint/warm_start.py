"""Starts a module from the weights of earlier work."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from expcore.checkpoint.foreign import Candidate, Weights, find_candidates, read_file, require_read, under
from expcore.checkpoint.store import read_checkpoint
from expcore.checkpoint.weights import Fit, bare_name, compare_weights, load_weights, plain_names
from expcore.errors import UserError, listing, suggestion
from expcore.util.layout import LAST, WEIGHTS, saved_checkpoints

_MOST_LISTED = 50


@dataclass(frozen=True)
class _Match:
    target: nn.Module
    prefix: str
    """The prefix is "model." if the target is the module's model, and otherwise empty."""
    candidate: Candidate
    kept: Weights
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
    patterns = (exclude,) if isinstance(exclude, str) else tuple(exclude)
    file, content, ema = _open(Path(path).expanduser(), ema=ema, trust=trust)
    found = find_candidates(content, part=part, ema=ema, source=str(file))
    match = max(_matches(module, found, patterns), key=_match_score)
    require_read(match.kept, file)
    _check_patterns(patterns, match, file)
    fit, name = match.fit, type(module).__name__ + (".model" if match.prefix else "")
    if not fit.loaded:
        problem = f"Nothing in {file} would be loaded into {name}. {fit.faults()}".strip()
        raise UserError(f"{problem} Check the model, `part` and `exclude`.")
    if fit.faults() and not partial:
        fix = "Pick a `part`, `exclude` those keys, or set `partial: true` to load what fits."
        raise UserError(f"{file} does not fit {name}. {fit.faults()} {fit.parametrization_hint() or fix}")
    load_weights(match.target, match.kept, strict=False, source=str(file))
    _report(module, match, name, file)
    return fit


def _open(path: Path, *, ema: bool, trust: bool) -> tuple[Path, Any, bool]:
    """Return the file, its content, and whether the EMA weights are still to be picked out of it."""
    if path.is_dir():
        selected, last = path / WEIGHTS, path / LAST
        if selected.is_file():
            if ema and last.is_file() and "ema" not in _content(last, trust):
                raise UserError(f"{path} was trained without EMA. Leave out `ema`.")
            return selected, _content(selected, trust), False
        saved = [last] if last.is_file() else saved_checkpoints(path)
        if not saved:
            raise UserError(f"{path} has no model.safetensors and no checkpoint. Name a file of weights.")
        path = saved[-1]
    return path, _content(path, trust), ema


def _content(file: Path, trust: bool) -> Any:
    content = read_file(file, trust=trust)
    if not (isinstance(content, Mapping) and {"format", "states", "shared"} <= content.keys()):
        return content
    del content  # Keeping it during the second read would double the memory.
    return read_checkpoint(file)["states"]


def _matches(module: nn.Module, found: list[Candidate], patterns: tuple[str, ...]) -> Iterator[_Match]:
    while isinstance(module, nn.DataParallel | DistributedDataParallel):
        module = module.module
    targets = {"": module}
    if isinstance(model := getattr(module, "model", None), nn.Module):
        targets["model."] = model
    else:
        # A task's weights also fit the bare model that it held.
        inner = [(each, under(each.weights, "model")) for each in found]
        bare = [replace(each, weights=kept) for each, kept in inner if len(kept) == len(each.weights)]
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
    spellings |= {re.sub("_(orig|mask)$", "", each) for each in spellings}  # Pruning adds these suffixes.
    globs = [pattern + end for pattern in patterns for end in ("", ".*")]
    return any(fnmatchcase(each, glob) for glob in globs for each in spellings)


def _check_patterns(patterns: tuple[str, ...], match: _Match, file: Path) -> None:
    keys = dict.fromkeys([*match.candidate.weights, *plain_names(match.target).values()])
    for pattern in patterns:
        if not any(_is_excluded(match.prefix, key, [pattern]) for key in keys):
            hint = suggestion(pattern, keys)
            raise UserError(f"`exclude` has {pattern!r}, which names nothing in {file}.{hint}")


def _report(module: nn.Module, match: _Match, name: str, file: Path) -> None:
    log = logging.getLogger("expcore")
    log.info("Started %s from %d weights in %s.", name, len(match.fit.loaded), file)
    if faults := match.fit.faults(_MOST_LISTED):
        log.warning("%s fits only in part. %s", file, faults)
    if skipped := match.candidate.skipped:
        log.warning("%s also holds networks that were not loaded: %s.", file, listing(skipped))
    outside = [each for each in plain_names(module).values() if not each.startswith(match.prefix)]
    if outside:
        log.warning("These lie outside the model, and keep their values: %s.", listing(outside, _MOST_LISTED))

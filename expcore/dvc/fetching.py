"""Gets the data that a checkout's stages depend on, and checks it and the code against dvc.lock."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from expcore.config.yaml12 import read_yaml, to_yaml
from expcore.dvc import internals
from expcore.dvc.checkout import Checkout
from expcore.dvc.internals import DVC, StatusEntry, copy_settings
from expcore.dvc.pipeline import PARAMS, PIPELINE
from expcore.errors import UserError
from expcore.util.atomic import write_text
from expcore.util.git import git_names
from expcore.util.paths import overlaps


@dataclass(frozen=True)
class LocalInput:
    """A dependency that came from this machine, since neither git nor DVC stores all of it."""

    path: str
    copied: bool
    """Whether it was copied from the workspace, and not read where it lies."""
    as_recorded: bool | None
    """Whether its digest is the one in dvc.lock, or None if that cannot be told."""


def fetch_inputs(
    checkout: Checkout, generated: str, show: Callable[[str], None], *, only_for: str | None = None
) -> tuple[list[str], list[LocalInput]]:
    """Get the stages' data. Return the ways in which dvc.lock is stale, and what came from this machine.

    A stage makes the folder `generated`, though it is no output. If the pipeline will not be rerun as a
    whole, name the first stage to run in `only_for`: the earlier outputs that it reads are then fetched too,
    and data that cannot be had is no error.
    """
    project, settings = checkout.project, _settings(checkout.workspace)
    is_in_checkout = internals.dvc_root(project).is_relative_to(checkout.scratch)
    if not (internals.is_initialized(project) and is_in_checkout):
        raise UserError("The revision has no .dvc folder. Commit .dvc/config.")
    # The checkout lacks the paths and logins of the workspace's remotes.
    copy_settings(project, settings, checkout.scratch / "cache")
    lock, frozen = internals.read_lock(project), _frozen_stages(project)
    checkout.repair_links(internals.locked_dependencies(lock))
    imports = _detach_imports(checkout)
    status = checkout.status()
    outputs = [entry for entry in status if entry.kind == "outs"]
    stored = [out for out in outputs if out.stage.endswith(".dvc") or out.stage.partition("@")[0] in frozen]
    computed = [out for out in outputs if out not in stored]
    made = [*(out.path for out in computed), generated]
    wanted = [checkout.followed(path) for path in _changed_dependencies(status)]
    if needed := [out for out in stored if overlaps(out.path, wanted)]:
        stages = list(dict.fromkeys(out.stage for out in needed))
        show(f"Getting {', '.join(stages)}")
        try:
            fetch_outputs(checkout, stages, imports)
        except UserError:  # An output that only the workspace has is copied from there below.
            homes = (project, checkout.workspace)
            if not only_for and not all(any((home / out.path).exists() for home in homes) for out in needed):
                raise
        status = checkout.status()
    copied = [path for path in _changed_dependencies(status) if checkout.add_untracked(path, made)]
    checkout.protect_outputs(made)
    if copied:
        status = checkout.status()
    changed, local = _changed_dependencies(status), []
    for path in dict.fromkeys([*copied, *changed, *internals.locked_dependencies(lock)]):
        if path in copied or checkout.lies_outside(path):
            as_recorded = None if lock is None or overlaps(path, made) else path not in changed
            local.append(LocalInput(path, not checkout.lies_outside(path), as_recorded))
    stale = _staleness(project, status, generated)
    read = [entry.path for entry in status if entry.kind == "deps" and entry.stage == only_for]
    if earlier := {out.stage for out in computed if overlaps(out.path, read)}:
        with suppress(UserError):
            fetch_outputs(checkout, sorted(earlier), {})
    _detach_frozen(project, frozen)
    return stale, local


def fetch_outputs(checkout: Checkout, stages: Sequence[str], imports: Mapping[Path, Any]) -> None:
    """Get the stages' outputs from the cache, or else from the remote or the source of the `imports`."""
    # The workspace's cache is only ever read: a pull goes to the checkout's own.
    settings, absent = _settings(checkout.workspace), list(stages)
    if (cache := Path(settings["cache"]["dir"])).is_dir():
        copy_settings(checkout.project, settings, cache)
        status = [] if checkout.run(*DVC, "checkout", "--", *stages)[0] else checkout.status()
        lacking = {entry.stage for entry in status if entry.kind == "outs"}
        absent = [stage for stage in stages if stage in lacking]
        copy_settings(checkout.project, settings, checkout.scratch / "cache")
    if absent:
        failure = f"The data of {', '.join(absent)} is in neither the cache nor the remote."
        fix = "Run `dvc push` where the data is, and check `dvc remote list` here."
        _write_pointers(imports, ("wdir", "frozen", "deps", "outs"))
        try:
            checkout.dvc("pull", "--force", "--", *absent, failure=failure, fix=fix)
        finally:
            _write_pointers(imports, ("wdir", "outs"))


def _settings(root: Path) -> dict[str, Any]:
    if (settings := internals.read_settings(root)) is None:
        raise UserError("This folder is in no DVC project. Run `dvc init`, and commit .dvc.")
    return settings


def _detach_imports(checkout: Checkout) -> dict[Path, Any]:
    """Drop each import's source, which `dvc status` would visit. Return the files as a pull needs them."""
    top, home, imports = internals.dvc_root(checkout.project), internals.dvc_root(checkout.workspace), {}
    for name in git_names("ls-files", "-z", "--", "*.dvc", cwd=top):
        if "deps" in (source := read_yaml(top / name) or {}):
            for repository in [dep["repo"] for dep in source["deps"] if "repo" in dep]:
                if (home / repository["url"]).is_dir():  # A relative path leads nowhere from the checkout.
                    repository["url"] = str((home / repository["url"]).resolve())
            imports[top / name] = source
    _write_pointers(imports, ("wdir", "outs"))
    return imports


def _write_pointers(imports: Mapping[Path, Any], keys: Sequence[str]) -> None:
    for path, source in imports.items():
        write_text(path, to_yaml({key: source[key] for key in keys if key in source}))


def _changed_dependencies(status: Sequence[StatusEntry]) -> list[str]:
    return list(dict.fromkeys(entry.path for entry in status if entry.kind == "deps"))


def _frozen_stages(project: Path) -> list[str]:
    stages = read_yaml(project / PIPELINE).get("stages", {})
    return [name for name, stage in stages.items() if stage.get("do", stage).get("frozen")]


def _detach_frozen(project: Path, frozen: Sequence[str]) -> None:
    """Drop the deps of frozen stages. Only a forced rerun would need them."""
    if frozen:
        yaml = YAML()  # It keeps the comments, which say who uses a dependency.
        pipeline = yaml.load(project / PIPELINE)
        for stage in (pipeline["stages"][name] for name in frozen):
            stage.get("do", stage).pop("deps", None)
        yaml.dump(pipeline, project / PIPELINE)


def _staleness(project: Path, status: Sequence[StatusEntry], generated: str) -> list[str]:
    """List each `stage: what` that differs from dvc.lock, other than by an output that is not made yet."""
    if (lock := internals.read_lock(project)) is None:
        return ["dvc.lock is not committed"]
    unmade = [entry.path for entry in status if entry.kind == "outs" and not (project / entry.path).exists()]
    stale = []
    for stage, kind, path, state in status:
        if kind == "command":
            stale.append(f"{stage}: its command")
        elif isinstance(state, dict):
            # prepare-run tracks all of params.yaml, but these sections change no result.
            if keys := [key for key in state if path != PARAMS or key not in ("runtime", "verify")]:
                stale.append(f"{stage}: {path} ({', '.join(keys)})")
        elif path == PARAMS:
            continue  # It is a dependency too, so that a new order of its keys reruns prepare-run.
        elif state == "modified" if kind == "outs" else not overlaps(path, [*unmade, generated]):
            stale.append(f"{stage}: {path}")
    # DVC cannot see these while the output between two stages is absent. It then lists both stages.
    links = internals.broken_links(lock, {entry.stage for entry in status})
    return list(dict.fromkeys([*stale, *(f"{stage}: {path}" for stage, path in links)]))

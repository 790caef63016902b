"""Gets the data that a checkout's stages depend on, and checks it and the code against dvc.lock."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from expcore.commands.verify.sandbox import Sandbox
from expcore.config.yaml12 import read_yaml, to_yaml
from expcore.dvc import internals
from expcore.dvc.checkout import Lender, overlap
from expcore.dvc.internals import StatusEntry, borrow_settings
from expcore.dvc.pipeline import PARAMS
from expcore.errors import UserError
from expcore.plan.run_id import PREPARE, VARIANT_RUNS
from expcore.util.atomic import write_text
from expcore.util.git import git


@dataclass(frozen=True)
class Borrowed:
    """Describes a dependency that came from this machine, since neither git nor DVC stores all of it."""

    path: str
    copied: bool
    """It was copied from the workspace. Otherwise it was read where it lies."""
    as_recorded: bool | None
    """Its digest is the one in dvc.lock. This is None if that cannot be told."""


def prepare(
    root: Path, box: Sandbox, show: Callable[[str], None], *, quick: bool = False
) -> tuple[list[str], list[Borrowed]]:
    """Get the data. Return the ways in which dvc.lock is stale, and what came from this machine.

    A `quick` check goes on without data that it cannot get, and fetches what earlier stages made.
    """
    settings = _settings(root)
    top = internals.dvc_root(box.project)
    if not (top / ".dvc").is_dir() or not top.is_relative_to(box.scratch):
        raise UserError("The revision has no .dvc folder. Commit .dvc/config.")
    # The checkout lacks the paths and logins of the workspace's remotes.
    borrow_settings(box.project, settings, box.scratch / "cache")
    lock, frozen = internals.read_lock(box.project), _frozen_stages(box.project)
    lender = Lender(root.resolve(), box.project, box.scratch)
    lender.repair_links(internals.locked_dependencies(lock))
    imports = _detach_imports(root, box.project)
    status = box.status()
    outputs = [entry for entry in status if entry.kind == "outs"]
    stored = [
        each for each in outputs if each.stage.endswith(".dvc") or each.stage.partition("@")[0] in frozen
    ]
    made = [*(each.path for each in outputs if each not in stored), VARIANT_RUNS.as_posix()]
    wanted = [lender.followed(path) for path in _changed_dependencies(status)]
    if needed := [each for each in stored if any(overlap(each.path, path) for path in wanted)]:
        show(f"Getting {', '.join(dict.fromkeys(each.stage for each in needed))}")
        with suppress(UserError) if quick else nullcontext():
            _fetch(root, box, needed, imports)
        status = box.status()
    copied = [path for path in _changed_dependencies(status) if lender.lend(path, made)]
    lender.shield(made)
    if copied:
        status = box.status()
    changed = _changed_dependencies(status)
    borrowed = []
    for path in dict.fromkeys([*copied, *changed, *internals.locked_dependencies(lock)]):
        if path in copied or lender.lies_outside(path):
            known = lock is not None and not any(overlap(path, each) for each in made)
            borrowed.append(
                Borrowed(path, not lender.lies_outside(path), path not in changed if known else None)
            )
    stale = _staleness(box.project, status)
    if quick:
        read = [each.path for each in status if each.kind == "deps" and each.stage == PREPARE]
        if earlier := {
            each.stage
            for each in outputs
            if each not in stored and any(overlap(each.path, path) for path in read)
        }:
            with suppress(UserError):
                fetch_stages(root, box, sorted(earlier))
    _detach_frozen(box.project, frozen)
    return stale, borrowed


def _detach_imports(root: Path, checkout: Path) -> dict[Path, Any]:
    """Drop each import's source, which `dvc status` would visit. Return the files as a pull needs them."""
    top, home, imports = internals.dvc_root(checkout), internals.dvc_root(root.resolve()), {}
    for name in filter(None, (git("ls-files", "-z", "--", "*.dvc", cwd=top) or "").split("\0")):
        if "deps" in (source := read_yaml(top / name) or {}):
            for repository in [each["repo"] for each in source["deps"] if "repo" in each]:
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
    stages = read_yaml(project / "dvc.yaml").get("stages", {})
    return [name for name, stage in stages.items() if stage.get("do", stage).get("frozen")]


def _settings(root: Path) -> dict[str, Any]:
    if (settings := internals.read_settings(root)) is None:
        raise UserError("This folder is in no DVC project. Run `dvc init`, and commit .dvc.")
    return settings


def _fetch(root: Path, box: Sandbox, outputs: Sequence[StatusEntry], imports: Mapping[Path, Any]) -> None:
    """Get stored outputs. One that only the workspace has is left to borrow."""
    try:
        fetch_stages(root, box, list(dict.fromkeys(each.stage for each in outputs)), imports)
    except UserError:
        if not all((box.project / each.path).exists() or (root / each.path).exists() for each in outputs):
            raise


def fetch_stages(
    root: Path, box: Sandbox, stages: Sequence[str], imports: Mapping[Path, Any] | None = None
) -> None:
    """Get the stages' outputs from the cache, or else from the remote or the source of the `imports`."""
    # The workspace's cache is only ever read: a pull goes to the sandbox's own.
    settings, absent = _settings(root), list(stages)
    if Path(settings["cache"]["dir"]).is_dir():
        borrow_settings(box.project, settings, Path(settings["cache"]["dir"]))
        lacking = (
            set() if box.check_out(*stages) else {each.stage for each in box.status() if each.kind == "outs"}
        )
        absent = [each for each in stages if each in lacking]
        borrow_settings(box.project, settings, box.scratch / "cache")
    if absent:
        failure = f"The data of {', '.join(absent)} is in neither the cache nor the remote."
        fix = "Run `dvc push` where the data is, and check `dvc remote list` here."
        _write_pointers(imports or {}, ("wdir", "frozen", "deps", "outs"))
        try:
            box.dvc("pull", "--force", "--", *absent, failure=failure, fix=fix)
        finally:
            _write_pointers(imports or {}, ("wdir", "outs"))


def _detach_frozen(project: Path, frozen: Sequence[str]) -> None:
    """Drop the deps of frozen stages. Only a forced rerun would need them."""
    if frozen:
        yaml = YAML()  # It keeps the comments, which say who uses a dependency.
        pipeline = yaml.load(project / "dvc.yaml")
        for stage in (pipeline["stages"][name] for name in frozen):
            stage.get("do", stage).pop("deps", None)
        yaml.dump(pipeline, project / "dvc.yaml")


def _staleness(project: Path, status: Sequence[StatusEntry]) -> list[str]:
    if (lock := internals.read_lock(project)) is None:
        return ["dvc.lock is not committed"]
    unmade = [entry.path for entry in status if entry.kind == "outs" and not (project / entry.path).exists()]
    unmade.append(VARIANT_RUNS.as_posix())  # prepare-run makes this folder, for a project with no variants.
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
        elif state == "modified" if kind == "outs" else not any(overlap(path, each) for each in unmade):
            stale.append(f"{stage}: {path}")
    # DVC cannot see these while the output between two stages is absent. It then lists both stages.
    links = internals.broken_links(lock, {entry.stage for entry in status})
    return list(dict.fromkeys([*stale, *(f"{stage}: {path}" for stage, path in links)]))

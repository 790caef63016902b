"""Finds out whether this release of expcore can rerun a revision, and which one can."""

from collections.abc import Sequence
from pathlib import Path

from expcore.config.params import load_params
from expcore.config.values import flatten
from expcore.config.variants import BASE
from expcore.config.yaml12 import read_yaml
from expcore.dvc.pipeline import PARAMS
from expcore.errors import UserError, listing
from expcore.plan.packages import PIN, Release, installed_release, other_release, read_pin
from expcore.plan.project import Project
from expcore.plan.run_id import TRAIN
from expcore.results.staleness import changed_defaults
from expcore.results.summary import Summary


def require_runnable(checkout: Path, summaries: Sequence[Summary]) -> None:
    """Fail, naming the release to install, if another made the results and this one would not rerun them."""
    release = _other_release(checkout, summaries)
    if release is None:
        return
    try:
        base = Project(checkout, load_params(checkout / PARAMS))
        base.stage(TRAIN.variant_name)
        written = read_yaml(checkout / PARAMS)
        for summary in summaries:
            if summary.variant in (BASE, *base.params.variants):
                now, then = flatten(base.select(summary.variant).params.training()), summary.record
                if keys := [
                    key for key in changed_defaults(then, written) if now.get(key) != then.params[key]
                ]:
                    raise UserError(f"The default of {listing(keys)} has changed.")
    except UserError as error:
        raise UserError(
            f"expcore {installed_release()} cannot rerun this revision. {error} {_how_to_install(release)}"
        ) from None


def other_release_note(checkout: Path) -> str:
    """Return a sentence, after a space, that names the revision's release if it is not this one."""
    release = _other_release(checkout, ())
    return f" {_how_to_install(release)}" if release else ""


def _other_release(checkout: Path, summaries: Sequence[Summary]) -> Release | None:
    """Go by the revision's pin, or else by the version in its results."""
    recorded = [Release(run.software.get("expcore")) for each in summaries for run in each.record.runs]
    known = filter(None, [read_pin(checkout), *recorded])
    return next((release for release in known if other_release(release, installed_release())), None)


def _how_to_install(release: Release) -> str:
    source = f"its {PIN} names" if release.url else "its results name"
    return f"Install expcore {release}, which {source}, and verify with that."

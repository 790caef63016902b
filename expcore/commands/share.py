"""`expcore push` and `expcore pull` move DVC experiments between machines, and check their weights."""

from collections.abc import Sequence
from pathlib import Path

from expcore.dvc.experiments import transfer
from expcore.dvc.internals import experiment_ref
from expcore.errors import UserError, listing
from expcore.plan.run_id import split_name
from expcore.results.revisions import Revision, RunFiles, load_all, resolve, with_variants
from expcore.util.git import git
from expcore.util.layout import WEIGHTS


def push(root: Path, names: Sequence[str], git_remote: str) -> str:
    """Upload whole experiments, and return a sentence that says how to get them."""
    experiments = _experiments(names)
    revisions = [resolve(root, name) for name in experiments]
    for revision in revisions:
        if revision.baseline is None:
            raise UserError(
                f"{revision.name} is no DVC experiment. Share a commit with `git push` and `dvc push`."
            )
        if absent := _without_weights(root, revision):
            raise UserError(
                f"DVC's cache here lacks the weights of {listing(absent)}, so nothing was pushed. Run this "
                "on the machine that trained them."
            )
    transfer(root, "push", git_remote, list(map(_ref, revisions)))
    for revision in revisions:
        _require_same(root, git_remote, revision)
    return f"Pushed with the weights. Elsewhere, run `git pull` and `expcore pull {' '.join(experiments)}`."


def pull(root: Path, names: Sequence[str], git_remote: str) -> str:
    """Download whole experiments, and return a sentence that says so."""
    experiments = _experiments(names)
    transfer(root, "pull", git_remote, experiments)
    for name in experiments:
        revision = resolve(root, name)
        _require_same(root, git_remote, revision)
        if absent := _without_weights(root, revision):
            raise UserError(
                f"The results of {name} are here, but DVC's remote lacks the weights of {listing(absent)}. "
                f"Run `expcore push {name}` on the machine that trained them, and pull again."
            )
    return f"Pulled {listing(experiments)} with the weights."


def _experiments(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(split_name(name)[0] for name in names))


def _ref(experiment: Revision) -> str:
    return experiment_ref(experiment.name, experiment.baseline or "")


def _require_same(root: Path, git_remote: str, experiment: Revision) -> None:
    """Fail if the git remote has another experiment under this name. DVC then moves nothing, and succeeds."""
    listed = git("ls-remote", "--end-of-options", git_remote, _ref(experiment), cwd=root)
    if listed and listed.split()[0] != experiment.commit:
        raise UserError(
            f"{git_remote} has another experiment named {experiment.name} than this machine has, and both "
            f"are left as they are. Rename yours with `dvc exp rename {experiment.name} NEW`."
        )


def _without_weights(root: Path, experiment: Revision) -> list[str]:
    """Name the experiment's runs whose weights are not in DVC's cache on this machine."""
    return [
        f"{experiment.name}:{run}"
        for result in load_all(root, with_variants(root, experiment))[0]
        for run in result.summary.run_ids
        if WEIGHTS not in RunFiles(root, result).trained(run.seed)
    ]

"""Finds the mistakes in a configuration's edges that show before anything trains."""

from expcore.config.edges import CONTINUE_FROM, INIT_FROM, Edge, changes_beyond_length
from expcore.config.schema import DataParams
from expcore.errors import UserError, listing
from expcore.plan.graph import ancestors_of
from expcore.plan.project import Project
from expcore.plan.run_id import TRAIN
from expcore.util.text import seed_list

_COSINE = "expcore.schedules.WarmupCosine"
_SPLIT_BY = {
    "expcore.data.table": ("label", "kind", "group", "time", "copies"),
    "expcore.data.images": ("group",),
}
"""The params, beside the shares and `split_seed`, that choose each reader's held-out examples."""


def check_edges(project: Project) -> None:
    for edge in project.edges:
        parent, init = project.select(edge.parent), project.params.train.init
        _check_seeds(project, parent, edge)
        if edge.key == CONTINUE_FROM and (obstacle := _obstacle_to_continuing(project, parent)):
            raise cannot_continue(project, obstacle)
        if edge.key == INIT_FROM and init and init.ema and parent.params.train.ema is None:
            raise UserError(
                f"params.yaml: {project.key('train.init.ema')}: {edge.parent} has no train.ema. Leave it out."
            )
    for ancestor in ancestors_of(project, TRAIN).values():
        if key := _splits_otherwise(project, ancestor):
            raise UserError(
                f"params.yaml: {project.variant} builds on {ancestor.variant}, which splits "
                f"{project.data_path} by another {key}, and so may train on held-out examples of "
                f"{project.variant}. Give both the same, or keep those examples in files of their own."
            )


def cannot_continue(project: Project, obstacle: object) -> UserError:
    return UserError(
        f"params.yaml: {project.key(CONTINUE_FROM)}: continuing {project.params.train.continue_from} would "
        f"not end as a run from nothing does, since {obstacle}. Remove the key to train from nothing, or "
        "start from the weights alone with train.init.from."
    )


def _check_seeds(project: Project, parent: Project, edge: Edge) -> None:
    seeds = parent.params.seeds
    unpaired = [seed for seed in project.params.seeds if seed not in seeds]
    if unpaired and (len(seeds) > 1 or edge.key == CONTINUE_FROM):
        rule = (
            "continues only its own seed"
            if edge.key == CONTINUE_FROM
            else "takes its own seed, or the only one"
        )
        raise UserError(
            f"params.yaml: {project.key(edge.key)}: {parent.variant} has {seed_list(seeds)}, and not "
            f"{seed_list(unpaired)}. A run {rule}, so change {parent.key('seeds')} or {project.key('seeds')}."
        )


def _obstacle_to_continuing(project: Project, parent: Project) -> str | None:
    params, before = project.params, parent.params
    if changes := changes_beyond_length(before.training(), params.training()):
        return f"the two differ in more than their length ({listing(changes)})"
    if params.train.loop:
        return "a loop of your own can depend on the run's length"
    lengths = [(before.train.epochs, params.train.epochs), (before.train.steps, params.train.steps)]
    if any(then and now and then > now for then, now in lengths):
        return "the parent is the longer one. train.epochs and train.steps count from the parent's start"
    schedule = params.scheduler
    if schedule and schedule.target == _COSINE and "total_steps" not in schedule.params:
        return (
            "every rate of a cosine depends on the run's length. expcore.schedules.WarmupStableDecay gives "
            "runs of any length one start"
        )
    return None


def _splits_otherwise(project: Project, ancestor: Project) -> str | None:
    """Name the key by which an ancestor that reads the same data holds out other examples."""
    ours, theirs = project.params.data, ancestor.params.data
    if not (ours and theirs) or (project.data_path, ours.target) != (ancestor.data_path, theirs.target):
        return None
    if ours.folds and ours.folds != theirs.folds:
        return "data.folds"
    if ours.target not in _SPLIT_BY or ours.params.get("train") != theirs.params.get("train"):
        return None
    before, now = _split_settings(project, theirs), _split_settings(project, ours)
    if not now["data.params.val"]:
        del now["data.params.val"]
        if not (ours.folds or now["data.params.test"]):
            return None
    return next((key for key in now if now[key] != before[key]), None)


def _split_settings(project: Project, data: DataParams) -> dict[str, object]:
    """Return what chooses the held-out examples. A split that has a file or a folder has the share 0."""
    defaults = {"split_seed": 0, "kind": "auto"}
    settings = {
        key: data.params.get(key, defaults.get(key)) or None
        for key in ("split_seed", *_SPLIT_BY[data.target])
    }
    for split, default in (("test", 0.2), ("val", 0.15)):
        share = data.params.get(split, default)
        is_given = isinstance(share, str) or (project.root / data.path / split).is_dir()
        settings[split] = 0 if is_given else share or 0
    return {"data.folds": data.folds} | {f"data.params.{key}": value for key, value in settings.items()}

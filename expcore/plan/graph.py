"""Answers which configurations and runs build on which. The graph is known before anything trains."""

from typing import Any

from expcore.config.edges import CONTINUE_FROM, INIT_FROM, Edge
from expcore.config.variants import variant_layers
from expcore.plan.project import Project
from expcore.plan.run_id import EVALUATE, TRAIN, RunId, Stage


def edges_of(project: Project, stage: Stage) -> list[Edge]:
    return [edge for edge in project.edges if edge.key.startswith("evaluate.") == (stage == EVALUATE)]


def parents_of(project: Project, *stages: Stage) -> dict[str, Project]:
    """Map the name of each configuration that these stages of this one build on to it."""
    return {edge.parent: project.select(edge.parent) for stage in stages for edge in edges_of(project, stage)}


def ancestors_of(project: Project, *stages: Stage) -> dict[str, Project]:
    """Return the parents of these stages, and all that their trainings build on in turn."""
    found: dict[str, Project] = {}
    pending = list(parents_of(project, *stages).values())
    while pending:
        if (parent := pending.pop()).variant not in found:
            found[parent.variant] = parent
            pending += parents_of(parent, TRAIN).values()
    return found


def parent_runs(project: Project, seed: int, *stages: Stage) -> dict[str, RunId]:
    """Map each parent's name to its run of the same seed, or else to its only run."""
    return {
        name: RunId(variant=name, seed=seed if seed in parent.params.seeds else parent.params.seeds[0])
        for name, parent in parents_of(project, *stages).items()
    }


def own_seeds(project: Project, stage: Stage) -> dict[str, list[int]]:
    """Map this configuration and each of the stage's ancestors to its seeds, if it lists its own."""
    base, lineage = project.base.params, {project.variant: project} | ancestors_of(project, stage)
    return {
        name: sorted(own.params.seeds)
        for name, own in sorted(lineage.items())
        if name in base.variants
        and any("seeds" in layer for layer in variant_layers(name, base.variants, base.presets).values())
    }


def rebuilt_parents(project: Project, stage: Stage) -> dict[str, Project]:
    """Return the parents whose tasks the stage builds, which runs their code.

    A warm start needs that only if the parent has stored no more than what its training changed.
    """
    return {
        edge.parent: parent
        for edge in edges_of(project, stage)
        if edge.key != CONTINUE_FROM
        and (parent := project.select(edge.parent))
        and (edge.key != INIT_FROM or parent.params.train.save == "trainable")
    }


def rebuilt_sections(project: Project, stage: Stage) -> dict[str, Any]:
    """Return the params from which the stage builds other configurations' tasks, by their names."""
    sections: dict[str, Any] = {}
    for name, parent in rebuilt_parents(project, stage).items():
        own, train = parent.params.model_dump(include={"model", "task"}), parent.params.train
        own["init"] = {"params": {"path": train.init_folder if train.save == "trainable" else None}}
        sections |= {f"({name})": own} | rebuilt_sections(parent, TRAIN)
    return sections

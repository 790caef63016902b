"""Describes each sweep for the live page: its trials, their rows, and how much each param mattered."""

from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from expcore.commands.ui.rows import Row, State, modified
from expcore.errors import UserError
from expcore.plan.attempts import project_name
from expcore.plan.failures import Failure
from expcore.plan.trials import Sweep, SweepRecord, Trial, all_sweeps
from expcore.results.revisions import Revision
from expcore.util.layout import LOG
from expcore.util.secrets import redact_settings

_FEWEST_TRIALS = 3


def add_trials(rows: dict[str, Row]) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """Give a row to each trial that has no results. Return the sweeps, and the name of each trial's row."""
    sweeps, names = [], {}
    for sweep in all_sweeps():
        with suppress(UserError, OSError):
            record, trials = SweepRecord.read(sweep.folder), sweep.trials()
            if record.project != project_name():
                continue
            for trial in trials:
                name = names[trial.name] = Revision(trial.name).select(trial.variant).name
                if trial.state != "complete":
                    own = replace(_trial_row(sweep, record, trial), name=name)
                    rows[name] = replace(rows[name], status=own.status) if name in rows else own
            listed = [
                trial.model_dump(include={"number", "state", "error"})
                | {"name": names[trial.name], "value": trial.value, "params": redact_settings(trial.params)}
                for trial in trials
                if trial.number is not None
            ]
            best, about = sweep.best(), {key: record.file[key] for key in ("metric", "space")}
            sweeps.append(
                {"name": sweep.name, "best": best and names.get(best.name), "trials": listed, **about}
            )
    return sweeps, names


def importances(name: str) -> dict[str, Any]:
    """Return each param's share of the effect on a sweep's metric, and a note on how that is measured."""
    if (sweep := next((sweep for sweep in all_sweeps() if sweep.name == name), None)) is None:
        raise UserError(f"There is no sweep named {name}.")
    complete = [trial for trial in sweep.search() if trial.state == "complete"]
    if find_spec("optuna") is None:
        return {"shares": {}, "note": "This needs Optuna. Run `pip install optuna`."}
    if len(complete) < _FEWEST_TRIALS or len({trial.value for trial in complete}) == 1:
        needs = f"This needs {_FEWEST_TRIALS} complete trials whose values differ"
        return {"shares": {}, "note": f"{needs}, and the sweep has {len(complete)} complete."}
    from expcore.commands.sweep import search
    from expcore.commands.sweep.spec import SweepFile

    shares = search.importances(SweepFile.model_validate(SweepRecord.read(sweep.folder).file), complete)
    return {"shares": shares, "note": f"By Optuna's PED-ANOVA, over the {len(complete)} complete trials."}


def _trial_row(sweep: Sweep, record: SweepRecord, trial: Trial) -> Row:
    """Describe a trial by its own record, for when it has neither attempts nor an experiment."""
    folder, own = sweep.trial_folder(trial.name), ("metric", "seeds", "prune", "variant", "space.")
    params = {key: value for key, value in record.settings.items() if not key.startswith(own)}
    states: dict[str, State] = {"pruned": "pruned", "failed": "failed"}
    has_failed = trial.state == "failed"
    return Row(
        trial.name,
        states.get(trial.state) or ("running" if sweep.is_live(trial) else "stopped"),
        params | redact_settings(trial.params),
        trial.seeds,
        modified([folder / Trial.FILE]),
        metrics={record.file["metric"]: trial.value},
        measured=f"the best validation of seed {trial.seeds[0]}",
        failures=[Failure(stage=None, message=trial.error or "It failed.")] * has_failed,
        folders={int(path.name): path for path in folder.glob("runs/*")},
        output=folder / LOG if has_failed else None,
    )

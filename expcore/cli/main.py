"""Defines the `expcore` command. Each subcommand imports its code when it runs, so `--help` stays quick."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import expcore
from expcore.cli import results
from expcore.cli.exits import new_app, run
from expcore.errors import EXIT_MISTAKE, ChildFailed, UserError
from expcore.util.secrets import redact, safe_traceback

GROUPS = {
    "Train": ("check", "repro", "sweep", "ui"),
    "Read the results": ("compare", "table", "report", "paper"),
    "Use a model": ("predict", "export"),
    "Share and reproduce": ("verify", "requirements", "push", "pull"),
    "Keep work in progress": ("attempts", "adopt", "clean"),
    "Use a cluster": ("cancel", "join"),
    "Set up": ("init", "doctor"),
}


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in GROUPS.items():
            # A description is cut to one line by default, so this takes its whole first sentence.
            firsts = (" ".join(str(self.commands[name].help).partition("\n\n")[0].split()) for name in names)
            rows = [
                (name.ljust(width), first.partition(". ")[0].removesuffix(".") + ".")
                for name, first in zip(names, firsts, strict=True)
            ]
            with formatter.section(title):
                formatter.write_dl(rows)


app = new_app(no_args_is_help=True, cls=GroupedCommands)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"expcore {expcore.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """expcore adds what DVC lacks for PyTorch experiments. Run the pipeline itself with `dvc repro`.

    Every command takes the same names: `wide` is a variant, `wide-0` its run of seed 0, and `0` the base's.
    `HEAD:wide-0` is that run in a commit, and `lower-lr:wide-0` in a DVC experiment.

    Example: expcore init my-project
    """


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="It is made if it is missing.")] = Path(),
    pin: Annotated[
        bool, typer.Option("--pin", help="Only pin the installed release, after an upgrade. This retrains.")
    ] = False,
) -> None:
    """Start a project, with git and DVC set up. It overwrites nothing, and says what to merge.

    Example: expcore init my-project
    """
    from expcore.commands.init import init_project, move_pin

    typer.echo("\n".join(move_pin(folder) if pin else init_project(folder)))


@app.command()
def doctor(
    fix: Annotated[
        bool, typer.Option("--fix", help="First repair DVC's lock files, and add missing deps to dvc.yaml.")
    ] = False,
) -> None:
    """Look for what trips people in this environment, repository and params.yaml, and list the devices.

    Exits with 1 if it finds a problem. Without --fix, it changes nothing.

    Example: expcore doctor
    """
    from expcore.commands.doctor import find_devices, find_problems, fix_problems

    if fix:
        for repaired in fix_problems():
            typer.echo(repaired)
    problems = find_problems()
    devices, device_problems = find_devices()
    problems += device_problems
    typer.echo(f"Devices: {', '.join(devices) or 'unknown'}")
    for problem in problems:
        typer.echo(f"\nPROBLEM: {redact(problem)}")
    if problems:
        raise typer.Exit(1)
    typer.echo("No problem found.")


@app.command()
def check(
    name: Annotated[str | None, typer.Argument(help="Check only this variant, or `base`.")] = None,
    pdb: Annotated[bool, typer.Option("--pdb", help="Open the debugger at a failure.")] = False,
    steps: Annotated[int, typer.Option(min=2, help="Steps in each trial.")] = 4,
    batch_size: Annotated[int, typer.Option(min=1, help="The most examples in one forward pass.")] = 4,
    variant: Annotated[str | None, typer.Option(help="The same as NAME.")] = None,
) -> None:
    """Run a few tiny batches through training, evaluation and artifacts, and touch no result.

    The steps run again, in another process and across a resume. The first thing that differs is named,
    and the exit code is then 1.

    Example: expcore check --pdb
    """
    from bdb import BdbQuit
    from pdb import post_mortem

    from expcore.commands.check import command as checking

    if name and variant:
        raise UserError("Give NAME or --variant, not both.")
    try:
        verdict = checking.check(steps, batch_size, variant=name or variant, say=typer.echo)
    except BdbQuit:
        raise typer.Exit(1) from None
    except Exception as error:
        if not pdb or isinstance(error, ChildFailed):
            raise
        mistake = isinstance(error, UserError)
        print(f"ERROR: {redact(str(error))}" if mistake else safe_traceback(error), file=sys.stderr)
        post_mortem(error.__traceback__)
        raise typer.Exit(EXIT_MISTAKE if mistake else 1) from None
    if verdict is not None:
        typer.echo(f"\n{redact(verdict)}")
        raise typer.Exit(1)


@app.command()
def repro(
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Runs to train at a time here.")] = 1,
    detach: Annotated[
        bool, typer.Option("--detach", help="Under SLURM, submit the runs and return.")
    ] = False,
    dry: Annotated[bool, typer.Option("--dry", help="Only list what each run needs, and why.")] = False,
) -> None:
    """Do what `dvc repro` does, with the stale runs trained side by side, each on its own GPU or cores.

    With runtime.executor, they run on that cluster.

    Example: expcore repro -j 4
    """
    if dry:
        from expcore.commands.repro.survey import dry_run
        from expcore.plan.project import Project
        from expcore.util.text import as_text

        typer.echo(redact(as_text(dry_run(Project.here()))))
        return
    from expcore.launch.local import start_fork_server
    from expcore.pipeline import PRELOAD

    if not detach:
        start_fork_server(PRELOAD)  # The server imports torch while this process imports DVC.
    from expcore.commands.repro.command import reproduce

    raise typer.Exit(reproduce(jobs, detach=detach))


@app.command()
def cancel(
    names: Annotated[
        list[str] | None, typer.Argument(help="Runs such as wide-0, or variants. By default, all.")
    ] = None,
    outdated: Annotated[
        bool, typer.Option("--outdated", help="Only those whose inputs have changed since.")
    ] = False,
) -> None:
    """Cancel this project's SLURM jobs. A run saves first, and `expcore repro` continues it.

    Example: expcore cancel --outdated
    """
    from expcore.commands.cancel import cancel_jobs

    typer.echo(cancel_jobs(names or [], outdated=outdated))


@app.command()
def sweep(
    file: Annotated[Path, typer.Argument(help="A YAML file with the metric, the trials and the space.")],
    jobs: Annotated[int, typer.Option("--jobs", "-j", min=1, help="Trials to run at a time.")] = 1,
    as_json: results.AsJson = False,
) -> None:
    """Search for params with Optuna. Each trial that completes is a DVC experiment.

    After a kill or a stop, the same command continues the search.

    Example: expcore sweep lr.yaml -j 4
    """
    from expcore.commands.sweep.driver import run_sweep

    results.show(*run_sweep(results.project_folder(), file, jobs), as_json, False)


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=0, max=65535, help="By default, that of the last start.")] = 0,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the page's URL.")] = False,
    anyway: results.Anyway = False,
) -> None:
    """Open a live page with every run, variant, experiment and sweep. It changes none.

    Example: expcore ui --port 8765 --no-browser
    """
    from expcore.commands.ui.server import serve

    serve(results.project_folder(), port, browser=not no_browser, anyway=anyway)


@app.command()
def join(
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for the first seed, and for each next.")
    ] = 600,
) -> None:
    """Lend this machine to a run with runtime.nodes above 1. Run it in the project's shared folder.

    Example: expcore join --wait 120
    """
    from expcore.launch import torchrun

    if torchrun.join(wait) == 0:
        raise UserError(
            "No run asked for this machine. Set runtime.nodes, and start `dvc repro` in this shared folder."
        )


@app.command()
def attempts(
    name: Annotated[
        str | None, typer.Argument(help="A run such as wide-0, or an attempt, whose log to show.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List running, stopped, killed and failed training, or show a run's log and traceback.

    Example: expcore attempts wide-0
    """
    from expcore.commands.attempts import list_attempts

    typer.echo(list_attempts(name, as_json=as_json), nl=False)


@app.command()
def adopt(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Runs such as wide-0, variants, experiments, attempts or folders. By default, every run."
        ),
    ] = None,
    anyway: Annotated[
        bool, typer.Option("--anyway", help="Adopt even if the data has changed, and mark the results.")
    ] = False,
) -> None:
    """Carry work over to changed params, code or data. The next `dvc repro` continues from it.

    Example: expcore adopt && dvc repro
    """
    from expcore.commands import adopt as adoption

    adoption.adopt(names or [], anyway=anyway)


@app.command()
def clean(
    names: Annotated[
        list[str] | None,
        typer.Argument(help="Runs such as wide-0, variants, experiments or attempts. By default, all."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove without asking.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
) -> None:
    """Remove attempts, to free their space. It spares running work, and finished work that DVC lacks.

    Example: expcore clean --yes
    """
    from expcore.commands import attempts as housekeeping

    def confirm() -> bool:
        with suppress(typer.Abort):
            return yes or typer.confirm("Remove them?")
        return False

    housekeeping.clean(names or [], dry_run=dry_run, confirm=confirm, say=typer.echo)


GitRemote = Annotated[str, typer.Option(metavar="NAME", help="The git remote that has the experiments.")]


@app.command()
def push(
    names: Annotated[list[str], typer.Argument(help="DVC experiments.")], git_remote: GitRemote = "origin"
) -> None:
    """Upload experiments with their weights. Unlike `dvc exp push`, it uses the current DVC remote.

    Example: expcore push lr-7
    """
    from expcore.commands import share

    typer.echo(share.push(results.project_folder(), names, git_remote))


@app.command()
def pull(
    names: Annotated[list[str], typer.Argument(help="DVC experiments.")], git_remote: GitRemote = "origin"
) -> None:
    """Download experiments with their weights. Unlike `dvc exp pull`, it uses the current DVC remote.

    Example: expcore pull lr-7
    """
    from expcore.commands import share

    typer.echo(share.pull(results.project_folder(), names, git_remote))


for _command in (
    results.verify,
    results.requirements,
    results.compare,
    results.table,
    results.report,
    results.paper,
    results.export,
    results.predict,
):
    app.command()(_command)


def main() -> None:
    run(app)

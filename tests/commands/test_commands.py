import importlib
import shlex
import sys

import pytest
import typer
from typer.testing import CliRunner

import expcore
from expcore.cli.exits import new_app
from expcore.cli.main import GROUPS, app
from tests.harness import REPOSITORY

COMMANDS = typer.main.get_command(app).commands
STAGES = sorted(path.stem for path in (REPOSITORY / "stages").glob("*.py"))

# The names that Windows lacks, taken from the real modules once the dependencies have chosen their ways.
WITHOUT_POSIX = """
import importlib, os, pkgutil, signal, sys
import dvc.output, dvc.repo.reproduce
import filelock, pandas, psutil, pyarrow, scipy.special, torch, torch._dynamo, typer

for name in ("fcntl", "grp", "pwd", "resource", "termios"):
    sys.modules[name] = None
for name in "fork getpgid getuid killpg register_at_fork sched_getaffinity sched_setaffinity setsid".split():
    vars(os).pop(name, None)
for name in ("SIGHUP", "SIGKILL", "SIGUSR1"):
    vars(signal).pop(name, None)

import expcore
for module in pkgutil.walk_packages(expcore.__path__, "expcore."):
    if module.name != "expcore.__main__":
        importlib.import_module(module.name)

from expcore.pipeline import evaluate, prepare, summarize, train
prepare.prepare_run()
train.train_seed(0)
evaluate.evaluate_seed(0)
summarize.summarize_seeds()
"""


def example(help_text, beginning):
    """The arguments of the help's example."""
    paragraph = " ".join(help_text.partition("Example: ")[2].partition("\n\n")[0].split())
    assert paragraph.startswith(beginning), help_text
    return shlex.split(paragraph.removeprefix(beginning).partition("&&")[0])


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help_with_an_example_that_it_accepts(command, name):
    COMMANDS[name].make_context(name, example(command(name, "--help"), f"expcore {name}"))


@pytest.mark.parametrize("name", STAGES)
def test_each_stage_has_help_with_an_example(name):
    stage = new_app()
    stage.command()(importlib.import_module(f"stages.{name}").main)
    args = example(CliRunner().invoke(stage, ["--help"]).output, f"python -m stages.{name}")
    typer.main.get_command(stage).make_context(name, args)


def test_version(command):
    assert command("--version") == f"expcore {expcore.__version__}\n"


@pytest.mark.dvc
def test_help_lists_the_commands_without_importing_torch(space):
    done = space.expcore("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "dvc", "pandas"}
    assert example(done.stdout, "expcore init")
    assert all(f"\n  {name} " in done.stdout for name in COMMANDS)


@pytest.mark.dvc
def test_the_stages_need_nothing_that_only_posix_has(project):
    project.run(sys.executable, "-c", WITHOUT_POSIX)
    assert project.json("results/metrics.json")["test"]["accuracy"]["mean"] > 0.2


def test_the_help_puts_each_command_in_one_group(command):
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(COMMANDS)
    assert "Use a model:\n  predict" in command("--help")
    assert command("--help").index("Train:\n  check") < command("--help").index("Set up:\n  init")

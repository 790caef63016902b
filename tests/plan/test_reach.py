"""`train.track_code: imports`: what a plan contains, and the run-time check for untracked code."""

import importlib
import logging
import random
import runpy
import shutil
from pathlib import Path

import pytest

import expcore
from expcore import UserError
from expcore.commands.adopt import adopt
from expcore.commands.init import init_project
from expcore.pipeline.prepare import prepare_run
from expcore.plan.inputs import Inputs
from expcore.plan.project import Project
from expcore.util import executed
from tests.harness import QUICK, Workspace

NETWORK = "from project import zoo\n{}\ndef network():\n    return zoo.network()\n"
OTHERS = [
    "project/a.py",
    "project/nets/__init__.py",
    "project/nets/b.py",
    "project/nets/c.py",
    "project/notes.md",
]
ALL = ["project/models.py", *OTHERS[:4]]


@pytest.fixture
def space(tiny):
    tiny.set({"train.track_code": "imports", "model.target": "project.own.network"})
    tiny.write("project/own.py", NETWORK.format(""))
    for name in OTHERS:
        tiny.write(name, "VALUE = 1\n")
    return tiny


def plan(space, variant="base"):
    with space.entered():
        return Inputs(Project.here(variant)).plan


def said(space, caplog):
    caplog.clear()
    with space.entered(), caplog.at_level(logging.INFO, "expcore"):
        prepare_run()
    return caplog.messages


@pytest.mark.parametrize(
    ("line", "reached", "widens"),
    [
        ("", [], False),
        ("import project.a", ["project/a.py"], False),
        ("from .nets import b", OTHERS[1:3], False),
        ("def later():\n    from project.nets.c import VALUE", [OTHERS[1], OTHERS[3]], False),
        ("from .nets import *", OTHERS[1:4], False),
        ("SPEC = {'target': 'project.nets.b.VALUE'}", OTHERS[1:3], False),
        ("import_module('.a', __package__)", ["project/a.py"], False),
        ("open('project/a.py')", ["project/a.py"], False),
        ("open(folder / 'notes.md')", ["project/notes.md"], False),
        ("import_module(f'project.nets.{name}')", OTHERS[1:4], True),
        ("importlib.import_module('project.nets.' + name)", OTHERS[1:4], True),
        ("import_module('.%s' % name, 'project.nets')", OTHERS[1:4], True),
        ("import_module(f'{__package__}.nets.{name}')", OTHERS[1:4], True),
        ("import_module(name)", ALL, True),
        ("from importlib import import_module as load", ALL, True),
        ("import sys as system\nsystem.path.append('project')", ALL, True),
        ("exec(text)", ALL, True),
        ("runpy.run_path(path)", ALL, True),
    ],
)
def test_the_plan_holds_what_can_be_reached(space, caplog, line, reached, widens):
    always = set(plan(space).inputs)
    assert {path for path in always if path.startswith("project/")} <= {
        f"project/{n}.py" for n in ("__init__", "own", "zoo")
    }
    space.write("project/own.py", NETWORK.format(line))
    assert set(plan(space).inputs) - always == set(reached)
    space.set({"variants": {"same": {}}})
    assert len([each for each in said(space, caplog) if "train.track_code: project/own.py" in each]) == widens


def test_a_file_that_cannot_be_parsed_widens_the_reach(space):
    space.write("project/own.py", "def broken(:")
    assert plan(space).inputs.keys() >= set(ALL)


def test_names_in_params_and_in_settings_count_as_do_other_files(space):
    space.write("project/vocabulary.txt", "a")
    space.write("project/net.yaml", "_target_: project.nets.c.VALUE\n")
    space.write("project/draft.ipynb", "{}")
    space.set({"task.params": {"pause": {"target": "project.a.VALUE"}}})
    inputs = plan(space).inputs.keys()
    assert inputs >= {"project/vocabulary.txt", "project/net.yaml", "project/nets/c.py", "project/a.py"}
    assert not inputs & {
        "project/draft.ipynb",
        "project/notes.md",
        "project/nets/b.py",
        "project/evaluation.py",
    }


@pytest.mark.parametrize(
    ("line", "counts"),
    [
        ("", []),
        ("print(__doc__)", ["own"]),
        ("zoo.network.__doc__", ["own", "zoo"]),
        ("inspect.getsource(zoo)", ["own", "zoo", "comment"]),
    ],
)
def test_docstrings_and_comments_count_only_for_code_that_reads_them(space, line, counts):
    space.write("project/own.py", NETWORK.format(line))
    changed = []
    for name, (file, text) in {
        "own": ("own", '"Doc."'),
        "zoo": ("zoo", '"Doc."'),
        "comment": ("zoo", "# Note."),
    }.items():
        before = plan(space)
        space.append(f"project/{file}.py", f"{text}\n")
        changed += [name] * (plan(space) != before)
    assert changed == counts


@pytest.mark.dvc
def test_an_edit_reruns_only_what_reaches_it(space):
    def ran():
        done = space.dvc("repro")
        return [
            line.split("'")[1] for line in done.output.splitlines() if "Running stage" in line
        ], done.output

    space.write("project/other.py", NETWORK.format(""))
    space.write(
        "project/evaluation.py", "from project import a\n\ndef more(*_):\n    return {'x': {'y': a.VALUE}}\n"
    )
    space.set({"variants": {"other": {"model": {"target": "project.other.network"}}}})
    space.set({"evaluate.target": "project.evaluation.more"})
    space.stages()
    space.dvc("commit", "--force")
    results = space.outcome()

    for name in ("project/zoo.py", "project/evaluation.py", "project/a.py", "stages/train_wrapper.py"):
        space.append(name, '\n\n"""A docstring."""  # A comment.\n')
    space.write("project/unrelated.py", "VALUE = 2\n")
    assert ran()[0] == ["prepare-run"]
    assert space.outcome() == results
    with space.entered():
        assert expcore.Experiment().load().model

    space.write("project/a.py", "VALUE = 2\n")
    space.append("project/other.py", "WIDTH = 2\n")
    stages, output = ran()
    assert sorted(stages) == [
        "evaluate-variant@other-0",
        "evaluate@0",
        "prepare-run",
        "summarize",
        "train-variant@other-0",
    ]
    assert "The training of other is stale. Changed: project/other.py: edited." in output
    assert "The evaluation of base is stale. Changed: project/a.py: edited." in output
    assert space.json("results/metrics.json")["x"]["y"]["mean"] == 2
    assert b"+WIDTH = 2" in (space / "runs/variants/other/train/0/code.patch").read_bytes()


def test_a_key_that_makes_a_run_stale_is_named(space, caplog):
    space.stages()
    assert said(space, caplog) == []
    space.set({"optimizer.params.lr": 0.5})
    assert said(space, caplog) == ["The training is stale. Changed: optimizer.params.lr: 0.05 -> 0.5."]


HIDDEN = """
import builtins
import importlib

from project import zoo

NAME = "project/" + "a" + ".p" + "y"
WAYS = {
    "import": lambda: getattr(importlib, "import_" + "module")("project" + "." + "a"),
    "exec": lambda: getattr(builtins, "ex" + "ec")(open(NAME).read(), {}),
    "runpy": lambda: getattr(__import__("runpy"), "run_" + "path")(NAME),
}


class Task(zoo.Classifier):
    def __init__(self, model, way=None):
        super().__init__(model)
        self.way = way

    def loss(self, batch):
        if self.way and self.training and self.step == 7:
            WAYS[self.way]()
        return super().loss(batch)

    def artifacts(self, directory):
        if not self.way:
            WAYS["import"]()


class Rows(zoo.Augmented):
    def __getitem__(self, index):
        if zoo.torch.utils.data.get_worker_info():
            WAYS["exec"]()
        return super().__getitem__(index)


def data(path):
    made = zoo.blobs(path)
    made.train = Rows(made.train.inputs, made.train.targets)
    return made
"""


@pytest.mark.parametrize("way", ["import", "exec", "runpy", "worker"])
def test_a_run_that_executes_an_unplanned_file_is_kept_but_not_recorded(space, way):
    space.write("project/hidden.py", HIDDEN)
    if way == "worker":
        space.set({"data.target": "project.hidden.data", "runtime.workers": 1})
    else:
        space.set({"task": {"target": "project.hidden.Task", "params": {"way": way}}})
    for _ in range(2):
        with pytest.raises(UserError, match=r"Run 0 ran project/a\.py, which its plan does not hold"):
            space.stages()
    assert not (space / "runs/train").exists()

    space.append("project/hidden.py", "UNRELATED = 1\n")
    with space.entered():
        adopt([])
    with pytest.raises(UserError, match=r"ran project/a\.py"):
        space.stages()
    space.append("project/hidden.py", 'USES = "a.py"\n')
    with space.entered():
        adopt([])
    space.stages()
    assert space.starts()[-1] >= (1 if way == "worker" else 8)
    weights = "runs/train/0/model.safetensors"
    assert space.outcome()[weights] == space.uninterrupted()[weights]


def test_an_evaluation_that_executes_an_unplanned_file_is_refused(space):
    space.write("project/hidden.py", HIDDEN)
    space.set({"task": {"target": "project.hidden.Task"}})
    with pytest.raises(UserError, match=r"The evaluation ran project/a\.py.*project/evaluation\.py"):
        space.stages()
    before = plan(space)
    space.append("project/evaluation.py", 'USES = "a.py"\n')
    space.stages()
    assert plan(space) == before


def test_a_module_that_dvc_does_not_track_gets_its_line(space):
    space.write("helpers_at_the_top.py", "VALUE = 1\n")
    space.write("project/own.py", NETWORK.format("import helpers_at_the_top"))
    with pytest.raises(UserError, match=r"Add `- helpers_at_the_top\.py` to the deps of prepare-run"):
        space.stages()


def test_a_harmless_edit_while_code_loads_stops_nothing(space):
    with space.entered():
        inputs = Inputs(Project.here())
        space.append("project/own.py", "# A comment.\n")
        space.append("project/a.py", "VALUE = 2\n")
        space.write("project/new.py", "")
        inputs.mark_loaded()
        space.write("project/vocabulary.txt", "a")
        inputs = Inputs(Project.here())
        space.append("project/own.py", "VALUE = 2\n")
        with pytest.raises(UserError, match=r"project/own\.py changed while this stage ran"):
            inputs.mark_loaded()


def test_code_that_is_edited_after_loading_stops_the_stage_only_if_it_runs(space):
    space.write("project/own.py", NETWORK.format("LATER = 'a.py'"))
    with space.entered():
        inputs = Inputs(Project.here())
        inputs.mark_loaded()
        space.append("project/a.py", "VALUE = 2\n")
        inputs.require_unchanged()
        runpy.run_path("project/a.py")
        with pytest.raises(UserError, match=r"project/a\.py changed while this stage ran"):
            inputs.require_unchanged()


def test_the_hook_names_parts_of_expcore_that_exist():
    named = [*executed._BOOKKEEPERS, executed._BUILDER]
    assert [
        name for name in named if not (Path(name).is_dir() or Path(name).with_suffix(".py").exists())
    ] == []


FORMS = [
    "import {name}\ndef value_{n}():\n    return {name}.value()",
    "from {package} import {last} as m{n}\ndef value_{n}():\n    return m{n}.value()",
    "def value_{n}():\n    from {relative} import value\n    return value()",
    "import importlib\ndef value_{n}():\n    return importlib.import_module('{name}').value()",
    "import importlib\ndef value_{n}(last='{last}'):\n"
    "    return importlib.import_module(f'{package}.{{last}}').value()",
    "import importlib\ndef value_{n}():\n    return importlib.import_module('.'.join({parts})).value()",
    "from expcore import build\ndef value_{n}():\n    return build({{'target': '{name}.value'}})",
    "import runpy\ndef value_{n}():\n    return runpy.run_module('.'.join({parts}))['value']()",
    "import {name}\ndef value_{n}():\n    return len({name}.__doc__)",
    "def value_{n}():\n    return len(open('project/made/' + 'table' + '.txt').read())",
]


def generate(space, draw):
    """Writes packages whose modules use later ones in every way. The first one's value scales the weights."""
    packages = ["project.made", "project.made.x", "project.made.x.y"]
    names = [f"{draw.choice(packages)}.m{index}" for index in range(8)]
    for package in packages:
        space.write(f"{package.replace('.', '/')}/__init__.py", '"""Doc."""\nSCALE = 1\n')
    space.write("project/made/table.txt", "SCALE = 1")
    for index, name in enumerate(names):
        uses = draw.sample(names[index + 1 :], min(draw.randint(index == 0, 2), len(names) - index - 1))
        lines = ['"""Doc."""', "import sys", "SCALE = 1"]
        for n, other in enumerate(uses):
            package, _, last = other.rpartition(".")
            relative = "." * (name.count(".") - 1) + other.removeprefix("project.made.")
            form = draw.choices(FORMS, [4, 4, 4, 2, 2, 1, 2, 1, 1, 1])[0]
            lines.append(
                form.format(
                    name=other, package=package, last=last, relative=relative, parts=other.split("."), n=n
                )
            )
        terms = "".join(f" + value_{n}()" for n in range(len(uses)))
        lines.append(f"def value():\n    return SCALE * sys.modules[__package__].SCALE{terms}\n")
        space.write(f"{name.replace('.', '/')}.py", "\n".join(lines))
    space.write("project/own.py", f"import torch\nfrom {names[0]} import value\n" + WEIGHTS)


WEIGHTS = """
def network():
    layer = torch.nn.Linear(6, 3)
    torch.nn.init.constant_(layer.weight, value())
    return layer
"""


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_any_edit_that_changes_the_weights_changes_the_plan(space):
    def state():
        with space.entered():
            importlib.invalidate_caches()
            return importlib.import_module("project.own").network().weight[0, 0].item(), Inputs(
                Project.here()
            ).plan

    draw, outcomes = random.Random(0), []
    for _ in range(12):
        shutil.rmtree(space / "project/made", ignore_errors=True)
        generate(space, draw)
        before, files = (
            state(),
            sorted(filter(lambda path: path.is_file(), (space / "project/made").rglob("*"))),
        )
        for path in draw.choices(files, k=12):
            old, new = draw.choice(
                [("SCALE = ", "SCALE = 1"), ("SCALE = ", "SCALE = 2"), ("Doc", "Docs"), ("\n", "  # a\n")]
            )
            path.write_text(path.read_text().replace(old, new, 1))
            after = state()
            outcomes.append((before[0] != after[0], before[1] != after[1]))
            before = after
    assert (True, False) not in outcomes
    assert min(outcomes.count((True, True)), outcomes.count((False, False))) > 20


@pytest.mark.dvc
def test_packages_at_the_top_of_a_repository_stay_where_they_are(tmp_path):
    space = Workspace(tmp_path / "old")
    space.write("models/mlp.py", "from torch import nn\nfrom utils.sizes import WIDTH\n" + OLD_NETWORK)
    space.write("utils/sizes.py", "WIDTH = 64\n")
    space.write("activations.py", "from torch import tanh\n")
    for name in (
        "train.py",
        "setup.py",
        "tests/test_a.py",
        "data/loading.py",
        ".venv/lib/a.py",
        "old-runs/a.py",
    ):
        space.write(name, "VALUE = 1\n")
    (note,) = [line for line in init_project(space.root) if line.startswith("dvc.yaml tracks your own")]
    assert "activations.py, data/loading.py, models, train.py, utils." in note
    space.set(QUICK | {"model.params": {}, "model.target": "models.mlp.Network"})
    space.run("dvc", "repro", "train-wrapper@0")
    script = "import expcore, torch; print(expcore.load('old/runs/train/0')(torch.zeros(1, 64)).shape)"
    assert Workspace(tmp_path).run("python", "-c", script).output == "torch.Size([1, 10])\n"
    before = plan(space)
    space.append("train.py", "VALUE = 2\n")
    assert plan(space) == before
    space.append("utils/sizes.py", "VALUE = 2\n")
    assert plan(space) != before

    (space / "project/models.py").unlink()
    for name in ("models", "utils"):
        (space / name).rename(space / "project" / name)
    with (
        space.entered(),
        pytest.raises(
            UserError, match=r"which is project/utils\. Import it as project\.utils\. Or move it back"
        ),
    ):
        expcore.build({"target": "project.models.mlp.Network"})


OLD_NETWORK = """
class Network(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 10)

    def forward(self, pixels):
        from activations import tanh

        return super().forward(tanh(pixels))
"""

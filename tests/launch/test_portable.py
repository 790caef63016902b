import pytest

from expcore.util import kernels

AVX2 = pytest.mark.skipif(kernels.instruction_set() == "other", reason="needs a CPU with AVX2")
STAGES = """
from expcore.pipeline.evaluate import evaluate_seed
from expcore.pipeline.prepare import prepare_run
from expcore.pipeline.train import train_seed

prepare_run(), train_seed(0), evaluate_seed(0)
from expcore.pipeline.summarize import summarize_seeds  # It imports NumPy, so it must come later.
summarize_seeds()
"""
OTHER_CPU = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "SSE4_2"}


@pytest.mark.parametrize(
    "module", ["pipeline.train", "pipeline.evaluate", "pipeline.job", "commands.check.command"]
)
def test_numpy_is_not_imported_before_its_kernels_are_chosen(project, module):
    project.run("python", "-c", f"import sys, expcore.{module}; assert 'numpy' not in sys.modules")


@AVX2
@pytest.mark.dvc
def test_the_dispatch_variables_of_another_cpu_change_no_byte(project, tmp_path):
    """tests/commands/verify/test_shipped.py shows that they do without the key."""
    project.set({"train.portable": True, "train.epochs": 1})
    other = project.copy(tmp_path / "other")
    assert "WARNING" not in project.expcore("repro").output
    other.run("python", "-c", STAGES, env=OTHER_CPU)
    assert project.outcome() == other.outcome()
    assert kernels.cpu_name() in (project / "runs/train/0/provenance.json").read_text()
    assert not any(kernels.cpu_name().encode() in content for content in project.outcome().values())


def test_where_it_cannot_apply_it_says_so_and_changes_nothing(tiny, monkeypatch, caplog):
    tiny.stages()
    weights, portable = "runs/train/0/model.safetensors", tiny.copy(tiny.root.with_name("portable"))
    portable.set({"train.portable": True})
    monkeypatch.setattr(kernels, "instruction_set", lambda: "other")
    portable.stages()
    assert "train.portable does not apply, since it needs Linux on an x86-64 CPU with AVX2" in caplog.text
    assert portable.outcome()[weights] == tiny.outcome()[weights]
    assert portable.json("results/record.json")["runs"][0]["environment"]["cpu"] == kernels.cpu_name()


@pytest.mark.parametrize(
    ("here", "capability", "recorded", "expected"),
    [
        ("AVX512", "AVX512", {"instructions": "AVX512"}, {}),
        ("AVX512", "AVX2", {"instructions": "AVX512"}, {"ATEN_CPU_CAPABILITY": "avx2"}),
        ("AVX512", "AVX2", {}, kernels._AVX2),
        ("AVX2", "AVX512", {"ATEN_CPU_CAPABILITY": "avx512", "OPENBLAS_CORETYPE": "SkylakeX"}, {}),
        (
            "AVX2",
            "DEFAULT",
            {"MKL_CBWR": "AVX", "PATH": "."},
            {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "AVX"},
        ),
        ("other", "AVX2", {}, {}),
    ],
)
def test_a_rerun_asks_only_for_instructions_that_this_cpu_has(
    monkeypatch, here, capability, recorded, expected
):
    monkeypatch.setattr(kernels, "instruction_set", lambda: here)
    assert kernels.replaying_variables(capability, recorded) == expected

from contextlib import closing

import pytest

from expcore.dvc import internals
from expcore.dvc.repair import find_damage, repair_damage
from tests.harness import Workspace, is_gone, wait_for

pytestmark = pytest.mark.dvc

PIPELINE = """
stages:
  make:
    foreach: [a, b, c]
    do:
      cmd: echo ${item} >> ../ran.txt && echo ${item} > ${item}.txt
      deps: [params.yaml]
      outs: ["${item}.txt"]
"""


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    space = Workspace.create(tmp_path_factory.mktemp("repair") / "p")
    space.write("dvc.yaml", PIPELINE)
    space.dvc("repro")
    space.whole = (space / "dvc.lock").read_bytes()
    return space


def test_a_lock_cut_at_any_byte_is_repaired_and_keeps_its_whole_entries(space):
    stages, lock = internals.parse_lock(space.whole)["stages"], space / "dvc.lock"
    third = space.whole.index(b"  make@c:") + 3
    repaired = 0
    for length in range(0, len(space.whole), 7):
        lock.write_bytes(space.whole[:length])
        repaired += len(repair_damage(space.root))
        kept = internals.parse_lock(lock.read_bytes()).get("stages", {})
        if length >= third:
            assert [kept["make@a"], kept["make@b"]] == [stages["make@a"], stages["make@b"]]
    assert repaired > 30


def test_the_entries_that_were_cut_off_come_from_git_so_nothing_runs_again(space, tmp_path):
    (space / "dvc.lock").write_bytes(space.whole)
    copy = space.copy(tmp_path / "p", without=("runs",))  # This leaves out the run cache.
    copy.commit()
    copy.write("dvc.lock", "")
    assert len(repair_damage(copy.root)) == 1
    copy.dvc("repro")
    assert not (tmp_path / "ran.txt").exists()


def test_a_merge_conflict_is_left_to_the_user(space):
    conflict = space.whole + b"<<<<<<< HEAD\n    size: 2\n=======\n    size: 3\n>>>>>>> other\n"
    (space / "dvc.lock").write_bytes(conflict)
    assert repair_damage(space.root) == []
    assert "restore it from git" in str(*find_damage(space.root))
    assert (space / "dvc.lock").read_bytes() == conflict


def test_a_file_that_dvc_is_writing_is_left_alone(space):
    space.write("dvc.lock", "")
    with internals.guarding(space.root, space / "dvc.lock") as held:
        assert held
        assert "Unable to acquire lock" in space.dvc("status", code=255).output
        assert "It is repaired" not in space.expcore("doctor", "--fix", code=1).output
    assert (space / "dvc.lock").read_bytes() == b""


@pytest.mark.parametrize("reaped", [True, False])
def test_a_killed_dvc_blocks_its_stage_only_until_it_is_reaped_or_the_lock_is_repaired(tmp_path, reaped):
    with closing(Workspace.create(tmp_path / "p")) as space:
        command = "test -e started || { touch started; exec sleep 60; }; touch out"
        space.write("dvc.yaml", f"stages:\n  slow:\n    cmd: {command}\n    outs: [out]\n")
        dvc = space.start("dvc", "repro")
        wait_for((space / "started").exists)
        family = [dvc, *dvc.children(recursive=True)]
        for member in family:
            member.kill()
        wait_for(lambda: all(map(is_gone, family)))
        assert "which is not DVC" in str(*find_damage(space.root))
        assert "is busy" in space.dvc("repro", code=255).output
        if reaped:
            dvc.wait()
        assert len(repair_damage(space.root)) == (0 if reaped else 1)
        space.dvc("repro")
        assert (space / "out").exists()


def test_expcore_repro_repairs_by_itself(tiny):
    for name in ("dvc.lock", ".dvc/tmp/rwlock"):
        tiny.write(name, "")
    assert tiny.expcore("repro").output.count("It is repaired.") == 2
    assert (tiny / "results/metrics.json").exists()

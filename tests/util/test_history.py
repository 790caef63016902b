import math
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from expcore.runs.history import History
from expcore.util.history import HistoryTail, read_frame, read_history

ACTIONS = st.one_of(
    st.tuples(st.sampled_from(["loss", "val/loss", "=a,b"]), st.floats()),
    st.sampled_from(["step", "save", "resume"]),
)


@settings(max_examples=40)
@given(st.lists(ACTIONS, max_size=25))
def test_it_equals_a_fresh_reading_after_every_write_and_resume(tmp_path_factory, actions):
    path = tmp_path_factory.mktemp("run") / "history.csv"
    history, tail, step = History(path, None, None), HistoryTail(path), 1
    saved = history.state_dict(), step
    for action in actions:
        if action == "step":
            step += 1
        elif action == "save":
            saved = history.state_dict(), step
        elif action == "resume":
            history.close()
            history, step = History(path, saved[0], None), saved[1]
        else:
            history.log(step, dict([action]))
        history.flush()
        tail.refresh()
        rows = list(read_history(path))
        for name in ("loss", "val/loss", "=a,b"):
            found = [(step, repr(float(value))) for step, value in zip(*tail.series(name), strict=True)]
            assert found == [(row["step"], repr(float(row[name]))) for row in rows if name in row]
    history.close()


def test_a_long_history_is_not_read_again(tmp_path):
    path = tmp_path / "history.csv"
    path.write_text("step,loss\n" + "".join(f"{step},0.5\n" for step in range(1, 100_001)))
    tail = HistoryTail(path)
    before = tail.bytes_read
    with path.open("a") as file:
        file.write("100001,inf\n100002,0.2")
    tail.refresh()
    assert tail.bytes_read - before < 40
    assert (tail.step, tail.latest(), len(tail.series("loss")[0])) == (100_001, {"loss": math.inf}, 100_001)


def test_a_frame_keeps_its_integers_and_leaves_out_half_a_line(tmp_path):
    path, header = tmp_path / "history.csv", "step,'=loss,unused\n"
    path.write_text(header + "1,0.30000000000000004,\n2,inf,\n3,0.")
    frame = read_frame(path)
    assert frame.dtypes.to_dict() == {"step": "int64", "=loss": "float64", "unused": "float64"}
    assert frame["=loss"].tolist() == [0.1 + 0.2, math.inf]
    path.write_text(header)
    assert read_frame(path).shape == (0, 3)


def test_reading_columns_imports_no_pandas(tmp_path):
    (tmp_path / "history.csv").write_text("step,loss\n1,\n2,0.5\n")
    code = (
        "import pathlib, sys; from expcore.util.history import HistoryTail; "
        "print(HistoryTail(pathlib.Path(sys.argv[1])).latest(), 'pandas' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "history.csv"], text=True)
    assert printed.strip() == "{'loss': 0.5} False"

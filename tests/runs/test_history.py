import pytest
import torch

from expcore import UserError
from expcore.runs.history import History, fetch
from expcore.util.history import read_history


def test_late_columns_widen_the_file_and_a_rewind_narrows_it(tmp_path):
    path = tmp_path / "history.csv"
    history = History(path, None, None)
    for step in range(1, 1001):
        history.log(step, {"loss": step / 4})
    saved = history.state_dict()
    history.log(1000, {"=late, name": 1})
    history.log(1001, {"loss": float("nan")})
    history.close()
    lines = path.read_text().splitlines()
    assert (lines[0], lines[1], *lines[-2:]) == (
        'step,loss,"\'=late, name"',
        "1,0.25,",
        "1000,250.0,1",
        "1001,nan,",
    )
    assert list(read_history(path))[999] == {"step": 1000, "loss": 250.0, "=late, name": 1}
    with path.open("a") as file:
        file.write("1002,0.")
    History(path, saved, None).close()
    assert path.read_text() == "step,loss\n" + "".join(f"{step},{step / 4}\n" for step in range(1, 1001))


def test_with_no_checkpoint_the_rows_before_the_first_new_step_stay(tmp_path):
    for steps in (range(1, 6), range(4, 7)):
        history = History(tmp_path / "history.csv", None, None)
        for step in steps:
            history.log(step, {"from": steps.start})
        history.close()
    assert [row["from"] for row in read_history(tmp_path / "history.csv")] == [1, 1, 1, 4, 4, 4]


@pytest.mark.parametrize("values", [{"a": torch.ones(2)}, {"a": "text"}, {"two\nlines": 1.0}])
def test_what_is_no_scalar_is_refused(tmp_path, values):
    with pytest.raises(UserError, match="scalar"):
        History(tmp_path / "history.csv", None, None).log(1, values)


def test_a_block_of_mixed_tensors_is_fetched_whole():
    assert fetch([torch.tensor([0.5]).half(), torch.tensor(2**40 + 1)]) == [0.5, 2**40 + 1]

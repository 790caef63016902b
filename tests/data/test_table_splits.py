import numpy as np
import pandas as pd
import pytest

from expcore import UserError
from expcore.data import table


@pytest.fixture
def visits(tmp_path):
    """60 patients with 8 visits each, in no order. A patient's label is random, and `row` names each row."""
    random = np.random.RandomState(0)
    patient = random.permutation(np.repeat(np.arange(60), 8))
    frame = pd.DataFrame(
        {
            "row": random.permutation(480) + 0.5,
            "who": [f"P{each}" for each in patient],
            "day": (pd.Timestamp("2024-01-01") + pd.to_timedelta(random.randint(0, 90, 480), "D")).astype(
                str
            ),
            "label": np.array(["ill", "well", "well"])[random.randint(0, 3, 60)][patient],
        }
    )

    def read(frame=frame, **options):
        frame.to_csv(tmp_path / "visits.csv", index=False)
        data = table(tmp_path / "visits.csv", label="label", scale="none", **options)
        splits = {"train": data.train, **data.held_out()}
        return data, {
            name: frame.set_index("row").loc[each.tensors[0][:, 0].numpy()] for name, each in splits.items()
        }

    read.frame = frame
    return read


def test_a_group_stays_in_one_split_and_is_no_input(visits):
    data, splits = visits(group="who")
    assert [each.who.nunique() for each in splits.values()] == [39, 9, 12]
    assert sum(map(len, splits.values())) == 480
    assert data.info["features"] == 1
    assert data.test.groups == list(splits["test"].who)
    assert "adjusted" not in data.info


@pytest.mark.parametrize("group", [False, "who"])
def test_the_folds_test_each_row_once_with_the_classes_in_proportion(visits, group):
    folds = [visits(fold=fold, folds=5, group=group)[1] for fold in range(5)]
    assert sorted(pd.concat(each["test"] for each in folds).index) == sorted(visits.frame.row)
    for splits in folds:
        assert sorted(pd.concat(splits.values()).index) == sorted(visits.frame.row)
        assert len(splits["val"]) == 72
        assert not group or sum(each.who.nunique() for each in splits.values()) == 60
    ill = [(each["test"].label == "ill").sum() for each in folds]
    assert max(ill) - min(ill) <= (8 if group else 1)


@pytest.mark.parametrize("form", ["dates", "slashes", "numbers"])
def test_training_comes_before_validation_and_that_before_the_test(visits, form):
    days = pd.to_datetime(visits.frame.day)
    times = {
        "dates": visits.frame.day,
        "slashes": days.dt.strftime("%Y/%m/%d %H:%M"),
        "numbers": days.dt.day_of_year,
    }
    _, splits = visits(visits.frame.assign(day=times[form]), time="day", group=False)
    assert (
        splits["train"].day.max()
        < splits["val"].day.min()
        <= splits["val"].day.max()
        < splits["test"].day.min()
    )
    assert 96 <= len(splits["test"]) < 110


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"group": True}, "the name of one column, false or null"),
        ({}, {"time": "day", "fold": 0, "folds": 200}, "too few different times"),
        ({}, {"time": "day"}, "'who' looks like a group"),
        ({}, {"fold": 2, "folds": 2}, "needs a fold below its folds"),
        ({}, {"group": "whom"}, "Did you mean 'who'"),
        ({}, {"group": "who", "fold": 0, "folds": 61}, "60 groups, too few for 61 folds"),
        ({"day": "03/04/2024"}, {"time": "day"}, "row 2 .* is no date with the year first"),
        ({"day": "2024-01-01"}, {"time": "day"}, "too few different times"),
        ({"who": [None] + ["a"] * 479}, {"group": "who"}, r"row 2, column 'who': the value is missing"),
    ],
)
def test_mistakes(visits, columns, options, message):
    with pytest.raises(UserError, match=message):
        visits(visits.frame.assign(**columns), **options)


@pytest.mark.parametrize("kind", ["text", "numbers", "dropped", "named", "regression", "sorted"])
def test_a_column_that_looks_like_a_group_stops_the_run(visits, kind):
    frame, options = visits.frame, {"drop": ["who"]} if kind == "dropped" else {}
    number = frame.who.str[1:].astype(int)
    if kind == "numbers":
        frame = frame.assign(who=number)
    elif kind == "sorted":
        frame = frame.assign(who=np.arange(480) // 8 + 1, label=np.arange(480) // 240)
    elif kind == "named":
        frame = frame.assign(label=np.arange(480) % 2).rename(columns={"who": "patient_id"})
    elif kind == "regression":
        frame = frame.assign(label=np.sin(number * 1e3) + np.arange(480) % 3 / 100)
    with pytest.raises(UserError, match=f"set data.params.group to {frame.columns[1]!r}.*set it to false"):
        visits(frame, **options)
    assert len(visits(frame, group=False, **options)[0].test) == 96
    assert len(set(visits(frame, group=frame.columns[1], **options)[0].test.groups)) == 12


def test_a_measurement_that_decides_the_label_is_no_group(visits):
    number = visits.frame.who.str[1:].astype(int)
    assert visits(visits.frame.assign(who=number / 10, label=number // 20))[0].info["features"] == 2
    assert visits(visits.frame.assign(label=np.arange(480) % 2))[0].info["features"] == 61


def in_files(folder, train, test, **options):
    train.to_csv(folder / "a.csv", index=False)
    test.to_csv(folder / "b.csv", index=False)
    return table(folder, label="label", train="a.csv", test="b.csv", **options)


def test_files_that_share_a_group_are_refused(visits, tmp_path):
    train, test = visits.frame[:400], visits.frame[400:]
    with pytest.raises(UserError, match=f"shares {test.who.nunique()} groups of 'who'"):
        in_files(tmp_path, train, test, group="who")
    with pytest.raises(UserError, match="'who' looks like a group"):
        in_files(tmp_path, train, test, val=0)


def test_files_that_keep_a_group_whole_need_no_option(visits, tmp_path):
    is_late = visits.frame.who >= "P5"
    assert len(in_files(tmp_path, visits.frame[~is_late], visits.frame[is_late], val=0).test) == is_late.sum()


def test_a_test_file_that_begins_before_training_ends_is_refused(visits, tmp_path):
    with pytest.raises(UserError, match=r"b\.csv begins before .*a\.csv ends"):
        in_files(tmp_path, visits.frame[:400], visits.frame[400:], time="day", group=False)


def assert_in_time_order(splits):
    train, val, test = (splits[name].day for name in ("train", "val", "test"))
    assert train.max() < val.min() <= val.max() < test.min()


def test_folds_in_time_each_learn_from_all_their_past(visits):
    folds = [visits(time="day", group=False, fold=fold, folds=3)[1] for fold in range(3)]
    for splits in folds:
        assert_in_time_order(splits)
        assert sum(map(len, splits.values())) == (visits.frame.day <= splits["test"].day.max()).sum()
        assert len(splits["test"]) == pytest.approx(120, abs=10)
    tested = pd.concat(each["test"] for each in folds)
    assert sorted(tested.index) == sorted(visits.frame.row[visits.frame.day >= tested.day.min()])


@pytest.mark.parametrize("folds", [{}, {"fold": 0, "folds": 2}, {"fold": 1, "folds": 2}])
@pytest.mark.parametrize("stays", ["short", "all along"])
def test_groups_and_time_order_hold_together(visits, folds, stays):
    frame = visits.frame
    if stays == "short":
        frame = frame.assign(day=frame.who.str[1:].astype(int) * 3 + np.arange(480) % 5)
    data, splits = visits(frame, time="day", group="who", val=0.3, **folds)
    assert_in_time_order(splits)
    assert sum(each.who.nunique() for each in splits.values()) == pd.concat(splits.values()).who.nunique()
    dropped = data.info["adjusted"]["rows_dropped_for_time"]
    assert folds or sum(map(len, splits.values())) + dropped == 480
    assert stays != "short" or dropped < 20


def measured(count, width=3):
    random = np.random.RandomState(0)
    return pd.DataFrame(random.randn(count, width).round(6)).assign(label=random.choice(["a", "b"], count))


def rows_of(split):
    return {tuple(row) for row in split.tensors[0].tolist()}


@pytest.mark.parametrize("options", [{}, {"group": False}, {"fold": 1, "folds": 4}, {"group": "site"}])
@pytest.mark.parametrize("width", [1, 5])
def test_copies_stay_in_one_split(tmp_path, options, width):
    frame = measured(200, width)
    frame = pd.concat([frame, frame[:60], frame[:5].assign(label="a")], ignore_index=True)
    frame = frame.assign(site=frame.index // 2) if options.get("group") else frame
    frame.assign(id=frame.index, name=[f"n{row}" for row in frame.index]).to_csv(tmp_path / "t.csv")
    data = table(tmp_path / "t.csv", label="label", **options)
    splits = [data.train, data.val, data.test]
    assert sum(map(len, splits)) == 265
    assert sum(len(rows_of(each)) for each in splits) == 200
    assert data.info["adjusted"]["copies_kept_together"] == 65


def test_copies_within_a_group_leave_the_split_as_it_is(visits):
    data, splits = visits(pd.concat([visits.frame, visits.frame[:50]]), group="who")
    assert set(splits["test"].who) == set(visits(group="who")[1]["test"].who)
    assert "adjusted" not in data.info


def test_copies_of_the_users_test_rows_are_dropped_from_training(tmp_path):
    frame = measured(200)
    data = in_files(tmp_path, frame[:160], pd.concat([frame[150:], frame[150:152]]))
    assert (len(data.train) + len(data.val), len(data.test)) == (150, 52)
    assert rows_of(data.test).isdisjoint(rows_of(data.train) | rows_of(data.val))
    assert data.info["adjusted"] == {"copies_dropped": 10}


def test_dropping_most_of_the_training_rows_needs_the_users_word(tmp_path):
    frame = measured(200)
    with pytest.raises(UserError, match=r"120 of its 160 rows .* data\.params\.copies"):
        in_files(tmp_path, frame[:160], frame[40:])
    assert len(in_files(tmp_path, frame[:160], frame[40:], val=0, copies=True).train) == 40
    assert len(in_files(tmp_path, frame[:160], frame[40:], val=0, copies=False).train) == 160


@pytest.mark.parametrize("columns", ["two", "many", "redundant"])
def test_equal_rows_that_are_different_cases_are_split_as_rows(tmp_path, columns):
    random = np.random.RandomState(0)
    frame = pd.DataFrame(random.randint(3, size=(1000, 7 if columns == "many" else 2)))
    if columns == "redundant":
        frame = frame.assign(**{f"again{n}": (frame[0] * n + frame[1]) % 9 for n in range(1, 9)})
    frame = frame.assign(label=(frame[0] + frame[1]) % 2)
    frame.to_csv(tmp_path / "t.csv", index=False)
    data = table(tmp_path / "t.csv", label="label")
    assert [len(each) for each in (data.train, data.val, data.test)] == [650, 150, 200]
    assert "adjusted" not in data.info
    assert len(in_files(tmp_path, frame[:800], frame[800:], val=0).train) == 800


def test_the_shipped_digits_are_split_as_they_always_were():
    data = table("data/digits.csv", label="digit")
    assert "adjusted" not in data.info
    assert (data.val.digest, data.test.digest) == (
        "2de764cef275a86084f8e6f58273eb41",
        "371ec1b8eb4ef6770e7418f278f471d4",
    )

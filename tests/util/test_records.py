import json

import pytest

from expcore import UserError
from expcore.runs.metadata import Provenance, Start

STORED = {"format": 1, "seed": 3, "git": None, "later": {"a": 1}, "starts": [{"time": "t", "later": 2}]}


def stored(folder, **changes):
    (folder / Provenance.FILE).write_text(json.dumps(STORED | changes))
    return folder


def test_a_field_of_a_later_release_survives_a_rewrite_and_an_absent_one_has_its_default(tmp_path):
    record = Provenance.read(stored(tmp_path))
    assert (record.seed, record.weights, record.adopted) == (3, None, [])
    record.starts.append(Start(time="u", command="caf\udce9.py"))
    record.write(tmp_path)
    written = json.loads((tmp_path / Provenance.FILE).read_text())
    assert (written["later"], written["starts"][0]["later"], written["git"]) == ({"a": 1}, 2, None)
    assert "plan" not in written
    assert Provenance.read(tmp_path).starts[1].command == "caf\udce9.py"


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format": 2}, "has format 2.*Upgrade expcore"), ({"seed": "x"}, r"provenance\.json is damaged: seed")],
)
def test_a_record_that_cannot_be_used_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        Provenance.read(stored(tmp_path, **changes))

import shutil

import pytest

from tests.harness import REPOSITORY
from tests.tex import needs_tex, pdf_text

pytestmark = [pytest.mark.dvc, needs_tex]


def test_a_setting_changes_the_number_in_the_pdf_and_a_broken_claim_stops_the_build(project):
    shutil.copytree(REPOSITORY / "examples/paper", project.root, dirs_exist_ok=True)

    def build(code=0):
        project.expcore("repro", "-j", "2")  # dvc repro would train too, but imports torch for each run.
        return project.dvc("repro", "paper/dvc.yaml", code=code).output

    def tuned():
        values = project.json("paper/expcore-record.json")["values"]
        return values[r"\result[percent]{tuned}{test/accuracy}"]["value"].replace(" ", "")

    assert "3 claims. Every claim holds." in build()
    before, text = tuned(), pdf_text(project / "paper/main.pdf")
    assert f"at{before}" in text
    assert "Fine-tuningfrom2images" in text
    assert "(2 pages" in (project / "paper/main.log").read_text(errors="replace")

    project.set({"variants.tuned.data.params.labelled": 10})
    build()
    text = pdf_text(project / "paper/main.pdf")
    assert tuned() != before
    assert f"at{tuned()}" in text
    assert "Fine-tuningfrom10images" in text

    project.write("paper/main.tex", (project / "paper/main.tex").read_text().replace("{worse}", "{better}"))
    failed = project.dvc("repro", "--single-item", "paper/dvc.yaml:pdf", code=255).output
    assert r"\claim{scratch}{better}{parity-mlp}{test/accuracy} fails. It is worse" in failed
    assert not (project / "paper/main.pdf").exists()

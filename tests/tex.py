"""Builds small LaTeX documents with the real pdflatex, and reads the text of the PDF."""

import shutil
import subprocess

import pytest

HAS_TEX = all(map(shutil.which, ("pdflatex", "pdftotext", "kpsewhich"))) and (
    subprocess.run(["kpsewhich", "booktabs.sty"], capture_output=True).returncode == 0
)
needs_tex = pytest.mark.skipif(not HAS_TEX, reason="needs texlive-latex-recommended and poppler-utils")


def document(preamble, body):
    return f"\\documentclass{{article}}\n{preamble}\n\\begin{{document}}\n{body}\n\\end{{document}}\n"


def pdf_text(path):
    """Without spaces, which pdftotext only guesses."""
    return "".join(subprocess.check_output(["pdftotext", "-raw", path, "-"], encoding="utf-8").split())


def typeset(folder, error=None):
    """The text of main.pdf. With `error`, LaTeX must report that and go on, as it does on Overleaf."""
    command = ["pdflatex", "-interaction=nonstopmode", "main"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    errors = done.stdout.partition("\n!")[2]
    assert bool(done.returncode) == bool(error), errors
    assert (error or "") in errors.replace("\n", "")
    return pdf_text(folder / "main.pdf")

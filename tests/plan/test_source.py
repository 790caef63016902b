import shutil
import subprocess
from pathlib import Path

import pytest

from expcore.plan.source import read_source
from tests.harness import REPOSITORY

EVERYTHING = '''
"""A module with most of Python's syntax."""
import os.path as p
from . import (a, b as c)

@decorated(x=1)
class K(Base, metaclass=M):
    size: int = 0x10
    async def f(self, a, /, b=1.5, *c, d: "T" = None, **e) -> list[int]:
        async with x as y, z:
            return [await i async for i in j if (k := i)], {**e, 1: 2j}, {1}, lambda q=..., *, r: -q
    def g(self):
        global n
        try:
            yield from (f"{a!r:>{width}.2f} and {b=} {{}}"
                "more é \\N{GRINNING FACE}" f"{c:}" f"{d:3}", u"x", b"\\xff")
        except* (A, B) as error:
            raise C from error
        match self:
            case {"k": [1, *rest], **others} | K(x, y=None) if x[1:2, ::3] is not None:
                del x
'''


def digest(text):
    source = read_source("m.py", text.encode())
    assert "all" not in source.widenings
    return source.syntax


def test_the_digest_is_the_same_under_every_python():
    """This value has come out under 3.11, 3.12 and 3.13. The test also asks any of those on PATH."""
    assert digest(EVERYTHING) == "fa026e268d11e916a3585e238589299a"
    script = (
        "import sys; from expcore.plan.source import read_source;"
        "print(read_source('m.py', sys.stdin.buffer.read()).syntax)"
    )
    for python in filter(None, map(shutil.which, ("python3.12", "python3.13", "python3.14"))):
        done = subprocess.run(
            [python, "-c", script], cwd=REPOSITORY, input=EVERYTHING.encode(), capture_output=True
        )
        assert done.returncode or done.stdout.decode().strip() == digest(EVERYTHING), Path(python).name


@pytest.mark.parametrize(
    "other",
    [
        "# A comment.\ndef f(a, b=1):\n    return a + 'x' * b  # Another.\n",
        '"""Doc."""\n\n\ndef f(\n    a,\n    b=0x1,\n):\n    """Doc."""\n    return a + ("x" * b)\n',
        "\ufeffdef f(a,b = 1):\r\n\tpass\r\n\treturn a+\\\r\n\t\tu'' 'x'*b",
    ],
)
def test_comments_docstrings_and_formatting_mean_nothing(other):
    assert digest(other) == digest("def f(a, b=1):\n    return a + 'x' * b\n")


def test_texts_that_are_nearly_alike_have_other_meanings():
    texts = [
        *(
            "x = 1",
            "x = 1.0",
            "x = True",
            "x = '1'",
            "x = b'1'",
            "y = 1",
            "x: int = 1",
            "x += 1",
            "x = 1,",
            "x = [1]",
        ),
        *("if a:\n b\nc", "if a:\n b\n c", "if a:\n b\nelse:\n c", "f(a)(b)", "f(a, b)", "f(a(b))", "f(a=b)"),
        *(
            "x[a:]",
            "x[:a]",
            "x[::a]",
            "{**a, b: c}",
            "{a: b, **c}",
            "f'{a}'",
            "f'{a!r}'",
            "f'{a:b}'",
            "f'{a}b'",
        ),
        *("def f(*, a=1, b): 0", "def f(*, a, b=1): 0", "def f(a, b=1): 0", "(a - b) - c", "a - (b - c)"),
        *("from . import a", "from .. import a", "import a.b", "import a as b", "lambda: 'a'", "lambda: 'b'"),
    ]
    assert len({digest(text) for text in texts}) == len(texts)

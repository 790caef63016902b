import pytest

from expcore import UserError
from expcore.commands.paper.reading import read_paper

A, B = r"\result{a}{m}", r"\result{b}{m}"


def read(folder, source, **others):
    for name, text in {"main.tex": source, **others}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_paper(folder, [folder / "main.tex"])


@pytest.mark.parametrize(
    "source",
    [
        f"% {B}\n{A}",
        rf"5\% {A} \\% {B}",
        rf"\url{{http://x/a%20b}} \href{{http://x/%7e}}{{{A}}}",
        rf"\verb|{B}| \verb*+%+ \lstinline[style=x]!{B}! \lstinline{{{B}}} {A}",
        *(rf"\begin{{{name}}} % {B} \end{{{name}}} {A}" for name in ("verbatim", "comment", "lstlisting")),
        f"% \\begin{{comment}}\n{A}\n% \\end{{comment}}",
        rf"\excludecomment{{old}} \begin{{old}} \begin{{x}} \end{{x}} {B} \end{{old}} {A}",
        rf"\iffalse {B} \ifx ab \else {B} \fi $a \iff b$ \ifthenelse{{}}{{}}{{}} {B} \else {A} \fi",
        f"\\if0\n{B}\n\\fi {A}",
        rf"\let\ifdraft\iffalse \ifdraft {A} \fi",
        rf"{A} \end{{document}} {B}",
        rf"\ifshort \end{{document}} \fi {A}",
        rf"\newcommand{{\cut}}[1]{{}} \cut{{{B}}} {A}",
        rf"\ifdraft \newcommand{{\note}}[1]{{#1}} \else \newcommand{{\note}}[1]{{}} \fi \note{{{A}}}",
        rf"\newcommand{{\unused}}{{{B}}} \results{{b}}{{m}} \string\result{{b}}{{m}} {A}",
        "\\result % a comment\n  { a }\n  {%\n m}",
        rf"\providecommand{{\result}}[2]{{??}} {A}",
        rf"\IfFileExists{{expcore.tex}}{{\input{{expcore}}}}{{\newcommand{{\result}}[2]{{??}}}} {A}",
        rf"\InputIfFileExists{{expcore}}{{}}{{\newcommand{{\result}}[2]{{??}}}} {A}",
        rf"\IfFileExists{{other.tex}}{{}}{{{A}}}",
        r"\expcoreresult{a}{m}",
        r"\newcommand*\acc[1]{\result{#1}{m}} \acc{a}",
        r"\newcommand{\acc}[2][m]{\result{#2}{#1}} \newcommand{\twice}[1]{\textbf{\acc{#1}}} \twice{a}",
        r"\def\acc#1#2{\result{#2}{#1}} \acc{m}{a}",
        r"\NewDocumentCommand{\acc}{O{m} m}{\result{#2}{#1}} \acc{a}",
        r"\let\res\result \res{a}{m}",
        r"\newcommand{\ours}{b} \renewcommand{\ours}{a} \result\ours{m}",
        r"\newenvironment{row}[1]{\result{#1}{m}}{} \begin{row}{a} \end{row}",
        r"\def\again{\result{a}{m}\ifdone\else\again\fi} \again",
    ],
)
def test_only_what_latex_would_run_counts(tmp_path, source):
    assert list(map(str, read(tmp_path, source).requests)) == [A]


def test_inputs_are_followed_and_each_use_has_its_file_and_line(tmp_path):
    main = "\ufeff\\usepackage[x]{amsmath, own}\\input{expcore}\r\n\\input{parts/one}\\include{two}\r\n"
    main += "\\subfile{parts/sub.tex} \\input bare \\import{parts/}{far}\r\n% \\input{two}\r\n\\input{absent}"
    paper = read(
        tmp_path,
        main,
        **{
            "own.sty": r"\newcommand{\acc}[1]{\result{#1}{m}}",
            "parts/one.tex": "% é\n\n\\acc{one}\\input{main}".encode("latin-1"),
            "two.tex": "\\claim{a}{better}\n{b}{m}\n\\param{a}{k}\n\\endinput\n\\acc{never}",
            "parts/sub.tex": r"\input{near} \end{document}",
            "parts/near.tex": r"\acc{near}",
            "bare.tex": r"\acc{bare}",
            "parts/far.tex": r"\acc{far}",
        },
    )
    places = [
        "parts/one.tex:3",
        "two.tex:1",
        "two.tex:3",
        "parts/near.tex:1",
        "bare.tex:1",
        "parts/far.tex:1",
    ]
    assert [request.where for request in paper.requests] == places
    assert paper.notes == ["main.tex:5: absent was not read, since it is not in the paper's folder."]


def test_a_paper_keeps_its_own_commands_of_the_same_names(tmp_path):
    source = r"\newtheorem{claim}{Claim} \newcommand{\param}{\theta} \begin{claim}{x} $\param{}$ \end{claim}"
    paper = read(tmp_path, source + r"\expcoreparam{a}{k}")
    assert (list(map(str, paper.requests)), paper.taken) == ([r"\param{a}{k}"], {"claim", "param"})
    assert paper.notes[0] == r"main.tex needs \input{expcore} in its preamble."


@pytest.mark.parametrize("own", [r"\newtheorem{claim}{Claim}", r"\newcommand{\claim}[4]{}"])
def test_a_claim_that_the_papers_own_command_would_swallow_is_refused(tmp_path, own):
    with pytest.raises(UserError, match=r"main\.tex:2: this claim would not be tested"):
        read(tmp_path, own + "\n\\claim{a}{better}{b}{m}")
    assert read(tmp_path, own + r"\claim{It is} better").requests == []

import re
import shutil
import subprocess

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from algoperf_shim.cli.console import print_table
from algoperf_shim.results.typeset import Table, latex, markdown

NAMES = [
    r"a_b&c%d$e#f{g}h~i^j\k",
    r"[1em]<l>|m|`n`'o'" + '"p"',
    r"*q*--r---s,,t!`u?`v",
    r"\input{absent}^^5cw\\x\|y",
    "![a](b)<i>&amp;~~c~~:smile:",
]


@given(st.text("\\`*_[]()<>|&~$@:!#;-. a1é", min_size=1).map(str.strip).filter(bool))
@example("".join(NAMES))
def test_a_markdown_parser_reads_each_cell_as_plain_text(name):
    parser = MarkdownIt().enable(["table", "strikethrough"])
    tokens = parser.parse(markdown(Table([name, "steps"], [[name, "1,200"], ["a\nb", name]])))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [
        [("text", text)] for text in (name, "steps", name, "1,200", "a b", name)
    ]


@pytest.mark.parametrize(
    ("name", "escaped"),
    [
        ("#$%&{}", r"\#\$\%\&\{\}"),
        ("\\^~", r"\textbackslash{}\textasciicircum{}\textasciitilde{}"),
        ("a_b", r"a\_\allowbreak{}b"),
        ("[a]--b", "{[}a{]}-{}-b"),
        ("β2\n\nλ", r"$\beta$2  $\lambda$"),
    ],
)
def test_latexs_special_characters_are_escaped(name, escaped):
    assert f"\n{escaped} & 1 \\\\\n" in latex(Table(["name", "steps"], [[name, "1"]]))


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")),
    reason="pdflatex or pdftotext is not installed",
)
def test_latex_prints_every_name_as_it_is_spelled_and_every_row_on_a_page(tmp_path):
    rows = [[name, "1.50×"] for name in [*NAMES, "βλ", *(f"row{i}." for i in range(90))]]
    (tmp_path / "table.tex").write_text(latex(Table(["name", "speed-up"], rows)), "utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage[T1]{fontenc}\usepackage{array, booktabs, graphicx}"
        r"\usepackage{lmodern}\begin{document}\input{table}\end{document}"
    )
    for command in ("pdflatex -halt-on-error -no-shell-escape paper", "pdftotext -raw paper.pdf"):
        subprocess.run(command.split(), cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
    printed = (tmp_path / "paper.txt").read_text("utf-8").replace(" ", "")
    assert [name for name, _ in rows if f"{name}1.50×" not in printed] == []
    assert "Overfull" not in (tmp_path / "paper.log").read_text("latin-1")


@pytest.mark.parametrize(("width", "first_line"), [(200, "entry w0 w1"), (40, "entry mine")])
def test_a_table_too_wide_for_the_terminal_is_turned(width, first_line, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(width))
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    print_table("", ["entry", *(f"w{n}" for n in range(17))], [["mine", *range(1000, 1017)]])
    printed = " ".join(re.sub(r"\x1b\[\d+m", "", capsys.readouterr().out).split())
    assert printed.startswith(first_line) and "1016" in printed


def test_a_note_under_a_table_stays_text():
    table, note = Table(["name"], [["a"]]), "Over <b>&$x."
    assert markdown(table, note=note).endswith("\n\nOver \\<b\\>\\&\\$x.\n")
    assert r"Over \textless{}b\textgreater{}\&\$x." in latex(table, note=note)

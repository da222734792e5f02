"""Tables as LaTeX and Markdown, in which every cell stays text."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

# pdfLaTeX has Greek letters in mathematics only.
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # They would continue a \\.
    | {letter: f"$\\{name}$" for letter, name in zip(_GREEK, _GREEK_NAMES.split(), strict=True)}
    | {
        "_": r"\_\allowbreak{}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
        "×": r"$\times$",
        "†": r"\dag{}",
        "\ufffd": "?",
    }
)
_NUMERIC = re.compile(r"[-\d.,/×†() e+]*(to [\d.,†) ]*)?")
_LONG = 40  # A column with a longer cell is wrapped.
_PAGE_LINES = 40


class Table(NamedTuple):
    """A table holds headings and rows of text."""

    header: list[str]
    rows: list[list[str]]


def printable(text: str) -> str:
    """Returns a text on one line, with a replacement for each character that can't be printed."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "\ufffd" for c in text)


def _latex_text(text: str) -> str:
    return re.sub(r"([-,])(?=\1)", r"\1{}", printable(text).translate(_LATEX))


def latex(table: Table, note: str = "") -> str:
    """Returns a table as a LaTeX tabular that shrinks to the text's width, and a note below.

    A table that is too long for a page becomes several tabulars.
    """

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(_latex_text, cells)) + r" \\"

    columns = "".join(
        r">{\raggedright\arraybackslash}p{18em}"
        if any(len(row[i]) > _LONG for row in table.rows)
        else "lr"[_is_numeric(table, i)]
        for i in range(len(table.header))
    )
    height = max((len(cell) // (_LONG + 1) + 1 for row in table.rows for cell in row), default=1)
    count = max(1, _PAGE_LINES // height)
    tabulars = (
        [
            r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            line(table.header),
            r"\midrule",
            *map(line, table.rows[start : start + count]),
            r"\bottomrule",
            "\\end{tabular}}\n",
        ]
        for start in range(0, len(table.rows) or 1, count)
    )
    needs = "% It needs \\usepackage{array, booktabs, graphicx}.\n"
    below = (
        f"\\par\\smallskip\\noindent{{\\footnotesize {_latex_text(note)}\\par}}\n" if note else ""
    )
    return needs + "\\par\\medskip\n".join(map("\n".join, tabulars)) + below


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$@]|:(?!\s)", r"\\\g<0>", printable(text))


def markdown(table: Table, note: str = "") -> str:
    """Returns a table as Markdown, with a note below."""
    sides = ["right" if _is_numeric(table, i) else "left" for i in range(len(table.header))]
    header = list(map(_markdown_text, table.header))
    rows = [list(map(_markdown_text, row)) for row in table.rows]
    text = tabulate(rows, header, "pipe", disable_numparse=True, colalign=sides if rows else None)
    return f"{text}\n\n{_markdown_text(note)}\n" if note else f"{text}\n"


def _is_numeric(table: Table, column: int) -> bool:
    return column > 0 and all(_NUMERIC.fullmatch(row[column]) for row in table.rows)

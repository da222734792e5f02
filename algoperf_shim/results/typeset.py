"""Tables as LaTeX and Markdown, in which every cell stays text."""

import re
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

    column_format = "".join(_latex_column(table, i) for i in range(len(table.header)))
    lines_per_row = max(
        (len(cell) // (_LONG + 1) + 1 for row in table.rows for cell in row), default=1
    )
    rows_per_page = max(1, _PAGE_LINES // lines_per_row)
    tabulars = [
        _tabular(Table(table.header, table.rows[start : start + rows_per_page]), column_format)
        for start in range(0, len(table.rows) or 1, rows_per_page)
    ]
    text = "% It needs \\usepackage{array, booktabs, graphicx}.\n"
    text += "\\par\\medskip\n".join(tabulars)
    if note:
        text += f"\\par\\smallskip\\noindent{{\\footnotesize {_latex_text(note)}\\par}}\n"
    return text


def _latex_column(table: Table, column: int) -> str:
    if any(len(row[column]) > _LONG for row in table.rows):
        return r">{\raggedright\arraybackslash}p{18em}"
    return "r" if _is_numeric(table, column) else "l"


def _tabular(table: Table, column_format: str) -> str:
    """Returns one tabular, in a box that shrinks it if it is wider than the text."""
    import pandas  # It is slow to import, and only saved tables need it.

    # The escaping of pandas would leave Greek letters, brackets and ligatures as they are.
    frame = pandas.DataFrame(
        [[_latex_text(cell) for cell in row] for row in table.rows],
        columns=[_latex_text(heading) for heading in table.header],
    )
    tabular = frame.style.hide(axis="index").to_latex(column_format=column_format, hrules=True)
    box = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
    return f"{box}{{%\n{tabular.rstrip()}}}\n"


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

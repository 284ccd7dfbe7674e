"""Writing a table as CSV, Markdown or LaTeX, escaped so that no cell is read as a formula or as markup."""

import csv
import io
import re
from collections.abc import Sequence

from genexp.evaluation.base import Table
from genexp.tracking import console

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_IN_LATEX = (
    {sign: rf"\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these two would be read as arguments of the line break before it.
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "†": r"\dag{}",
        "`": "'",
    }
)


def as_csv(table: Table) -> str:
    text = io.StringIO()
    # Quoted, or a spreadsheet that splits on semicolons could find a formula inside a cell.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(as_spreadsheet_text, row) for row in (table.columns, *table.rows)
    )
    return text.getvalue()


def as_spreadsheet_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula. A leading apostrophe keeps it text."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    text = console.printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith("\t") else text


def as_markdown(table: Table) -> str:
    head, *rows = (f"| {' | '.join(map(markdown_text, row))} |\n" for row in (table.columns, *table.rows))
    return "".join([head, "|" + " --- |" * len(table.columns) + "\n", *rows])


def markdown_text(value: object) -> str:
    """Escape Markdown's special characters, except an underscore inside a word, as in a metric's name."""
    letter_or_digit = r"[^\W_]"
    underscore_at_edge = rf"(?<!{letter_or_digit})_|_(?!{letter_or_digit})"
    return re.sub(rf"[\\`*|<>\[\]&$~]|{underscore_at_edge}", r"\\\g<0>", _one_line(value))


def as_latex(table: Table, text_columns: int, footnotes: Sequence[str] = ()) -> str:
    """Return a booktabs table. The first `text_columns` columns are aligned left, and the others right."""
    head, *rows = (" & ".join(map(_latex_text, row)) + " \\\\\n" for row in (table.columns, *table.rows))
    alignment = "l" * text_columns + "r" * (len(table.columns) - text_columns)
    body = f"\\toprule\n{head}\\midrule\n{''.join(rows)}\\bottomrule\n"
    notes = "".join(f"\\par{{\\footnotesize {_latex_text(note)}}}\n" for note in footnotes)
    return f"\\begin{{tabular}}{{{alignment}}}\n{body}\\end{{tabular}}\n{notes}"


def _latex_text(value: object) -> str:
    return "".join(_IN_LATEX.get(character, character) for character in _one_line(value))


def _one_line(value: object) -> str:
    return " ".join(console.printable(console.number(value)).split())

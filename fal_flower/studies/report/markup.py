"""A table as Markdown or LaTeX. In both, a name stays plain text."""

import re

from fal_flower.studies.report.table_text import Cells

_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*`"},  # after a line's end, these begin an argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "≤": r"$\le$",
    "∞": r"$\infty$",
    "−": "$-$",
    **{
        letter: f"$\\{name}$"
        for letter, name in zip(
            "αβγεηθλμρσΔ",
            [
                "alpha",
                "beta",
                "gamma",
                "epsilon",
                "eta",
                "theta",
                "lambda",
                "mu",
                "rho",
                "sigma",
                "Delta",
            ],
            strict=True,
        )
    },
}


def markdown(text: str) -> str:
    return re.sub(r"([][\\`*_<>|$&~#@])", r"\\\1", " ".join(text.split()))


def markdown_table(cells: Cells) -> str:
    head, *body = ([markdown(cell) for cell in row] for row in cells)
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX))


def latex_table(cells: Cells, caption: str) -> str:
    """It needs the booktabs package."""
    head, *body = (" & ".join(map(latex, row)) + r" \\" for row in cells)
    return "\n".join(
        [
            r"\begin{table}",
            r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{latex(caption)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
            *(r"\toprule", head, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}",
            "\\end{table}\n",
        ]
    )

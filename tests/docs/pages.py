"""The manual's pages, and their blocks of code."""

import re

from tests.helpers import ROOT

PAGES = [
    *(ROOT / name for name in ("README.md", "CONTRIBUTING.md", "experiments/results/README.md")),
    *sorted(ROOT.glob("docs/*.md")),
]
BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```", re.M | re.S)


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """Return each block's language, and its code without the indent of a list."""
    found = BLOCK.findall((ROOT / page).read_text("utf-8"))
    return [(language, re.sub(f"(?m)^{indent}", "", code)) for indent, language, code in found]

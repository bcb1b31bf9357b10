import re

import pytest

from tests.docs.pages import BLOCK, PAGES, name_of
from tests.helpers import ROOT


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """GitHub drops a heading's punctuation, and joins its words with dashes."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https://)([^)]*)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_link_resolves(page):
    assert [
        (target, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_the_readme_links_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {target for target, _ in links(ROOT / "README.md")}


def test_every_page_that_the_code_names_exists():
    code = "".join(path.read_text("utf-8") for path in ROOT.glob("fal_flower/**/*.py"))
    named = re.findall(r"docs/[\w-]+\.md", code)
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []

"""What can be checked of the manual without running its commands."""

import re
import runpy

import pytest

from tests.support import CHECKOUT

WRITTEN = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PAGES = [*WRITTEN, *sorted(CHECKOUT.glob("docs/reference/*.md")), CHECKOUT / "CONTRIBUTING.md"]


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in found]


@pytest.mark.parametrize("page", [*PAGES, CHECKOUT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_named_paths_lead_somewhere(page):
    paths = re.findall(r"`((?:fedminimax|tests|benchmarks|scripts|examples|docs)/[\w/.-]*)", prose(page))
    targets = [*links(page), *((CHECKOUT / path, "") for path in paths)]
    assert [file for file, _ in targets if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in targets if anchor and anchor not in anchors(file)] == []


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(CHECKOUT / "README.md")}


def test_the_reference_is_what_the_code_gives():
    pages = runpy.run_path(str(CHECKOUT / "scripts/reference.py"))["pages"]()
    assert sorted(pages) == sorted(CHECKOUT.glob("docs/reference/*"))
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is stale. Run: python scripts/reference.py"

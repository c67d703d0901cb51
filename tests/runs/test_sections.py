"""A report says the same in the terminal and on a page, and a user's text stays text in both."""

import json
from html.parser import HTMLParser
from pathlib import Path

import pytest

from fedminimax.cli import main
from fedminimax.runs.logging.rendering import as_page, for_terminal, shown
from fedminimax.runs.logging.sections import Gallery, Paragraph, Picture, Section, Table
from fedminimax.runs.logging.summary import describe_report, report_sections
from tests.inference.runs import trained

FIGURES = {
    "test": {"rows": 120, "deviance": 0.5, "error": 12345.6},
    "clients": {
        "east": {"rows": 70, "deviance": 0.25, "error": None},
        "west": {"rows": 50, "deviance": 0.85, "error": 0.00123},
    },
    "periods": {"2020": {"rows": 120, "deviance": 0.5, "error": 2.0}},
}
TABLES = [
    ["figure", "value"],
    ["deviance", "0.500"],
    ["error", "12,346"],
    ["client", "rows", "deviance", "error"],
    ["east", "70", "0.250", "undefined"],
    ["west", "50", "0.850", "0.0012"],
    ["period", "rows", "deviance", "error"],
    ["2020", "120", "0.500", "2.000"],
]


class Page(HTMLParser):
    """The tags, attributes, texts and table rows that a browser would find."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts, self.rows = [], {}, [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(attributes)
        if tag == "tr":
            self.rows.append([])

    def handle_data(self, text):
        self.texts.append(text)
        if text.strip() and self.tags[-1] in ("td", "th"):
            self.rows[-1].append(text)


def test_a_tasks_own_figures_are_printed_whole_and_by_client_and_period():
    first, *tables = describe_report({"figures": FIGURES}).splitlines()
    assert first == "Test set: 120 rows."
    assert [line.split() for line in tables] == TABLES


def test_the_card_has_those_figures_too():
    trained(task="classify", rounds=0)
    Path("run/report.json").write_text(json.dumps({"figures": FIGURES}))
    assert main(["card", "run"]) == 0
    assert [row for row in Page(Path("card.html").read_text()).rows if row in TABLES] == TABLES


def test_a_terminal_shows_some_of_many_clients_and_a_page_all():
    clients = {f"c{number}": FIGURES["test"] for number in range(25)}
    report = {"figures": FIGURES | {"clients": clients, "periods": {}}}
    *_, last, note = describe_report(report).splitlines()
    assert (last.split()[0], note) == ("c19", "(20 of 25 clients; report.json has them all)")
    page = Page(as_page("title", report_sections(report), "card"))
    assert page.rows[-1][0] == "c24"
    assert "Periods" not in page.texts


@pytest.mark.parametrize("name", ['"><script>alert(1)</script>', "{{ 7 * 7 }} & &amp;", "<b onclick='x'>"])
def test_a_name_stays_text_wherever_it_stands_on_a_page(name):
    blocks = [Paragraph(name), Table([name], [[name]], folded_under=name), Gallery([Picture(name, b"")])]
    page = Page(as_page(name, [Section(name, blocks)], "card"))
    assert page.texts.count(name) == 7
    assert page.attributes["alt"] == name
    assert not {"script", "b"} & set(page.tags)


def test_a_name_cannot_steer_the_terminal():
    name = "\x1b[2J"
    assert "\x1b" not in for_terminal([Section("", [Paragraph(name), Table([name], [[name]])])])


def test_a_figure_keeps_its_leading_digits_in_any_unit():
    figures = [0.0, 0.98765, -3.2e-7, 250_000.4, 3e15, 1200, float("nan")]
    assert list(map(shown, figures)) == ["0.000", "0.988", "-3.2e-07", "250,000", "3e+15", "1,200", "undefined"]

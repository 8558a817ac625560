"""The docs show only what the tests run, and name all that the commands take."""

import re
from xml.etree import ElementTree

import pytest

from benchmarks.goodput import plot
from host_agent.cli import agent
from tests.rig.tools import CHECKOUT

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_each_example_is_from_a_file_that_the_tests_run(page):
    tests = "".join(path.read_text() for path in CHECKOUT.glob("tests/*/test_*.py"))
    for source, block in re.findall(r"(?:<!-- (\S+) -->\n)?```(?:python|bash)\n(.*?)\n```", page.read_text(), re.S):
        assert source, block
        assert source.rpartition("/")[2] in tests
        pattern = ".*".join(map(re.escape, re.split(r"\n *\.\.\.\n", block)))
        assert re.search(pattern, (CHECKOUT / source).read_text(), re.S), block


@each_page
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(CHECKOUT)})" not in readme] == []


def test_each_page_that_the_code_names_exists():
    sources = (path for package in ("host_agent", "bridge_client") for path in (CHECKOUT / package).rglob("*.py"))
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text())}
    assert named and [name for name in named if not (CHECKOUT / name).exists()] == []


def test_each_file_among_the_examples_is_shown_or_linked_and_a_test_names_it():
    """A module that other examples import is run with them."""
    examples = [path for path in CHECKOUT.glob("examples/*") if path.is_file()]
    imported = set(re.findall(r"^from (\w+) import", "".join(path.read_text() for path in examples), re.M))
    pages = "".join(page.read_text() for page in PAGES)
    tests = "".join(path.read_text() for path in CHECKOUT.glob("tests/*/test_*.py"))
    for path in (path for path in examples if path.stem not in imported):
        assert f"examples/{path.name}" in pages
        assert (path.with_suffix(".py") if path.suffix == ".yaml" else path).name in tests


def test_the_reference_has_every_command_and_option():
    reference = (CHECKOUT / "docs/reference.md").read_text()
    for name in agent.list_commands(None):
        command = agent.get_command(None, name)
        assert re.search(rf"(`|bridge-agent ){name}\b", reference)
        for option in (word for parameter in command.params for word in parameter.opts if word.startswith("--")):
            assert option in reference


def test_the_goodput_plot_shows_the_figures_of_the_table():
    page, picture = ((CHECKOUT / "docs" / name).read_text() for name in ("benchmarks.md", "goodput.svg"))
    assert picture == plot.draw(page), "run `make plot`"
    bars = [shape for shape in ElementTree.fromstring(picture) if shape.get("fill") in (plot.BLUE, plot.GREY)]
    shown = [f"{100 * float(bar.get('width')) / plot.FULL:.0f}" for bar in bars]
    assert shown == re.findall(r"\| (\d+) % \|", page.partition("## Goodput")[2].partition("\n## ")[0])

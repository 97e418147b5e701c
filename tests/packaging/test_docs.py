"""The manual's generated pages are current, and what it links to or names exists."""

import re
import runpy
import tomllib

import pytest

from agent.core.profile import Profile, parse_profile
from agent.core.settings import Settings
from agent.core.slurm import Slurm
from agent.interfaces.cli.main import TOPICS, cli
from support import CHECKOUT

DOCS = CHECKOUT / "docs"
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", CHECKOUT / "tests/faults/README.md", *DOCS.rglob("*.md")]


def links_of(page):
    """Return each local link as a path and an anchor."""
    links = [link.partition("#") for link in re.findall(r"\]\((?!http)(.+?)\)", page.read_text())]
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, _, anchor in links]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(DOCS / "generate.py"))["pages"]()

    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "Run: python docs/generate.py"


def test_the_help_lists_every_command():
    listed = [name for commands in TOPICS.values() for name in commands]

    assert sorted(listed) == [cli.get_command(None, name).name for name in cli.list_commands(None)]


@pytest.mark.parametrize("model", [Profile, Slurm, Settings])
def test_every_key_has_a_description(model):
    assert [name for name, field in model.model_fields.items() if not (field.description or field.exclude)] == []


def test_the_example_profiles_are_valid():
    shipped = [path.read_text() for path in CHECKOUT.glob("hosts/examples/*.toml")]
    printed = [text for page in PAGES for text in re.findall(r"```toml\n(.*?)```", page.read_text(), re.S)]

    assert shipped
    assert printed
    for text in shipped + printed:
        parse_profile("example", tomllib.loads(text))


def test_the_errors_in_the_troubleshooting_guide_exist():
    cells = re.findall(r"^\| (`.*?`) \|", (DOCS / "guides/troubleshooting.md").read_text(), re.M)
    kinds = re.findall(r"\w+", " ".join(cells))
    source = "".join(path.read_text() for path in CHECKOUT.glob("agent/**/*.py"))

    assert kinds
    assert [kind for kind in kinds if f'"{kind}"' not in source] == []


def test_the_source_files_that_the_manual_names_exist():
    named = {path for page in PAGES for path in re.findall(r"`((?:agent|tests)/[\w/.]+)`", page.read_text())}

    assert named
    assert [path for path in named if not (CHECKOUT / path).exists()] == []


def test_the_readme_quotes_the_sample_note():
    quoted = re.findall(r"^> (.+)", (CHECKOUT / "README.md").read_text().replace("docs/sample/", ""), re.M)
    sample = (DOCS / "sample/gpu-cuda-graph-deep.md").read_text()

    assert quoted
    assert [line for line in quoted if line.strip("*") not in sample] == []


def test_no_link_is_dead():
    dead = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links_of(page)
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]

    assert dead == []


def test_the_index_links_to_every_page():
    linked = {target for target, _ in links_of(DOCS / "README.md")}

    assert set(DOCS.rglob("*.md")) - linked == {DOCS / "README.md", *DOCS.glob("sample/*.md")}

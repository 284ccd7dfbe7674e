"""What the docs point to exists, so that renaming a module or a heading can't leave them behind."""

import dataclasses
import re

import pytest

from genexp import Evaluator, Presentation
from tests.support.docs import PAGES, prose
from tests.support.jobs import ROOT

PACKAGE = ROOT / "genexp"


def source_paths_in(page):
    """Return the paths in backticks that are Python files, or folders in the project or its package."""
    source_folders = {"genexp", "tests", "conf", "docs", "benchmarks"}
    source_folders |= {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    paths = []
    for path in re.findall(r"[`\s]([\w/]+(?:\.py|/))`", prose(page)):
        if path.endswith(".py") or path.split("/")[0] in source_folders:
            paths.append(path)
    return paths


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def names_in_tables(heading):
    """Return the name that starts each table row in one section of docs/own-code.md."""
    section = prose("docs/own-code.md").partition(f"# {heading}\n")[2].partition("\n#")[0]
    return set(re.findall(r"^\| `(\w+)", section, re.MULTILINE))


def test_every_source_path_exists():
    paths = {(page, path) for page in PAGES for path in source_paths_in(page)}
    assert ("docs/architecture.md", "evaluation/session.py") in paths
    missing = [(page, path) for page, path in paths if not ((ROOT / path).exists() or (PACKAGE / path).exists())]
    assert not missing


@pytest.mark.parametrize("page", PAGES)
def test_every_link_within_the_project_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors_in(target)):
            broken.append(link)
    assert not broken


def test_the_documented_interface_is_exactly_the_evaluators():
    config_keys = {field.name for field in dataclasses.fields(Evaluator)}
    hooks = {name for name in vars(Evaluator) if not name.startswith("_")} - config_keys
    assert names_in_tables("The interface") == hooks
    assert names_in_tables("Warnings and the report") == {field.name for field in dataclasses.fields(Presentation)}

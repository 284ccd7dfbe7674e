"""The docs' own examples, so that tests run what readers copy."""

import re
import shlex

from tests.support.jobs import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def prose(page):
    """Return a page's text without its code blocks."""
    return re.sub(r"^```.*?^```", "", (ROOT / page).read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def save_files(page, folder):
    """A block that starts with a comment such as `# metrics.py` is that file."""
    for block in code_blocks(page, "(?:python|yaml)"):
        if named := re.match(r"(?:# @package _global_\n)?# ([\w/]+\.\w+)\n", block):
            (folder / named[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / named[1]).write_text(block, encoding="utf-8")


def commands_in(page):
    lines = "".join(code_blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[3:] for line in lines if line.startswith("python -m genexp")]

"""The docs' own examples, so that tests run what readers copy."""

import re

from tests.support.jobs import ROOT


def code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )

"""The manual's examples, for the tests that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def example(page, holding, language="python"):
    """The page's first block of code that has this text."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if holding in block)


def run(code, **names):
    """The names that the code defines, with those that it was given."""
    exec(code, names)
    return names

"""The manual says what the code does."""

import re
from pathlib import Path

import pytest
from prometheus_client.metrics import MetricWrapperBase

from casi.options import DECLARATIONS
from casi_server import metrics

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]


def option_rows():
    return [
        f"| `{name}` | `{option.default}` | {option.allowed} | {option.help} |"
        for name, option in DECLARATIONS.items()
    ]


def test_the_table_of_options_is_their_declarations():
    assert "\n".join(option_rows()) in (ROOT / "docs/api.md").read_text()


def test_every_metric_is_described():
    exported = {
        family.name
        for metric in vars(metrics).values()
        if isinstance(metric, MetricWrapperBase)
        for family in metric.describe()
    }
    page = (ROOT / "docs/metrics.md").read_text()
    assert set(re.findall(r"^\| `(casi_\w+?)(?:_total)?`", page, re.MULTILINE)) == exported


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/method.md", "docs/estimates.md"])
def test_the_first_example_prints_what_its_comments_say(page, capsys):
    code = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)

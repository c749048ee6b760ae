"""The table of limits in docs/api.md states the code's numbers."""

import re

from casi import limits
from casi.context import questions
from casi.evaluators import endpoint
from casi.files import json_files, table_files
from casi.plugins import gateway
from casi.plugins.runners import remote
from tests.manual import ROOT

SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹"
ROWS = {
    "A group, encoded": ["MAX_GROUP_BYTES"],
    "A gRPC message": ["MAX_MESSAGE_BYTES"],
    "Rollouts": ["MAX_ROLLOUTS"],
    "Actions in a rollout": ["MAX_MASK_ACTIONS", "MAX_ACTIONS", "MAX_TURN_ACTIONS"],
    "Actions with": ["MAX_EXACT_ACTIONS"],
    "Candidates": ["MAX_CANDIDATES", "MAX_GROUP_CANDIDATES"],
    "Distinct texts": ["MAX_FIELDS"],
    "Subset values": ["MAX_RETURNED_SUBSETS"],
    "A `value`": ["MAX_MAGNITUDE"],
    "A run's name": ["MAX_LABEL_LENGTH"],
    "Σ actions": ["MAX_TABLE_CELLS"],
    "Σ subsets": ["MAX_WORK"],
    "Σ subsets \N{MULTIPLICATION SIGN} pool": ["MAX_POOL_ENTRIES"],
    "A request to a remote": [remote._DEFAULT_REQUEST_BYTES, gateway._MAX_REQUEST_BYTES],
    "An HTTP": [endpoint._MAX_REPLY_BYTES],
    "A budget": ["MAX_CALLS"],
    "A line": [json_files.MAX_LINE_CHARACTERS],
    "A row": [table_files.MAX_ROW_BYTES],
    "Passages": [questions.MAX_PASSAGES],
}


def numbers(cell):
    pattern = rf"([0-9](?:[0-9,e]*[0-9])?)([{SUPERSCRIPTS}]*)( MiB)?"
    for digits, power, unit in re.findall(pattern, cell):
        exponent = int(power.translate(str.maketrans(SUPERSCRIPTS, "0123456789")) or 1)
        yield float(digits.replace(",", "")) ** exponent * (2**20 if unit else 1)


def test_each_row_has_the_codes_numbers():
    section = (ROOT / "docs/api.md").read_text().split("## Limits")[1].split("\n## ")[0]
    _, *rows = re.findall(r"^\| (.*) \| (.*) \|$", section, re.MULTILINE)
    for (subject, cell), (start, given) in zip(rows, ROWS.items(), strict=True):
        assert subject.startswith(start)
        assert list(numbers(cell)) == [vars(limits).get(each, each) for each in given], subject


def test_every_limit_has_a_row():
    stated = {each for given in ROWS.values() for each in given}
    assert {name for name in vars(limits) if name.startswith("MAX_")} <= stated

"""The example of a plain GRPO loop, with casi's lines and without them."""

import sys

from harness.programs import ROOT, output

LINES = (ROOT / "examples/plain_loop.py").read_text().split('"""', 2)[2].splitlines()


def final_reward(lines):
    return float(output(sys.executable, "-c", "\n".join(lines)).split()[-1])


def test_five_lines_make_a_working_loop_learn_sooner():
    plain = [line for line in LINES if not line.endswith("# casi")]
    assert len(LINES) - len(plain) <= 5
    assert "casi" not in "".join(plain)
    assert 0.2 < final_reward(plain) < final_reward(LINES) - 0.2

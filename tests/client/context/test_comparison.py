import pytest

from casi.context import Plan, Question, Round
from casi.context.comparison import compare


def test_differences_are_paired_and_questions_without_gold_are_left_out_of_recall():
    slow, fast = Plan("top-k"), Plan("ascp")

    def result(i):
        rounds = {
            slow: [Round("no", ["a"], [1.0], [], [], 10.0 * i + 1)],
            fast: [Round("yes", ["a", "b"], [1.0, 0.0], [], [], 10.0 * i)],
        }
        return Question("Who?", [], ["yes"] if i % 2 else None), rounds

    first, second = compare([slow, fast], map(result, range(10)))
    assert first.differences == {}
    assert second.means["seconds"].low < 40 < 50 < second.means["seconds"].high
    assert (second.means["PR@T"].estimate, second.means["PR@T"].groups) == (1, 5)
    for name, expected in {"PR@T": 1, "ECR": -0.5, "passages": 1, "seconds": -1}.items():
        difference = second.differences[name]
        assert [difference.low, difference.high] == pytest.approx([expected] * 2)

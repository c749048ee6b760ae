import random
import re
import string

import numpy as np
import pytest

from casi.answers import answer_labels, exact_match, holds_answer, normalize
from casi.errors import InvalidInputError


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("It had 4210 people.", "4,210 people"),
        ("It had 4,210 people.", "4210"),
        ("The US.", "U.S."),
        ("a U.S.-based firm", "US"),
        ("J. K. Rowling", "J.K. Rowling"),
        ("Beatles, I think", "The Beatles"),
        ("Lord of Rings", "The Lord of the Rings"),
        ("Lord of the Rings", "Lord of Rings"),
        ("Hewlett Packard", "Hewlett-Packard"),
        ("Hewlett\u2013Packard", "Hewlett Packard"),
        ("Obama\u2019s wife", "Obama"),
        ("O\u2019Neill", "ONeill"),
        ("(1931\u20131935)", "1935"),
        ("2.5 or 5.", "5"),
        ("about $2.5 million", "2.5 million"),
        ("CE\u0301SAR", "César"),
        ("答案是北京。", "北京"),
        ("是1997年", "1997"),
        ("It is A.", "A"),
        ("New\nYork", "new york"),
    ],
)
def test_found(text, answer):
    assert holds_answer(text, ["something else", answer])


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("2.5", "5"),
        ("2.5", "2"),
        ("2.5", "25"),
        ("25", "2.5"),
        ("4,210", "210"),
        ("in 1997", "19"),
        ("Russia", "U.S."),
        ("not able", "notable"),
        ("Vitamin C", "Vitamin A"),
        ("काम", "कम"),
        ("Paris", "A"),
        ("anything", ""),
        ("", ""),
        ("what?", "?"),
    ],
)
def test_not_found(text, answer):
    assert not holds_answer(text, [answer])


def test_exact_match():
    assert exact_match(" The U.S.\n", ["Canada", "us"])
    assert not exact_match("in the US", ["US"])
    assert not exact_match("25", ["2.5"])
    assert not exact_match("", [""])
    assert not exact_match("The", ["A"])


@pytest.mark.parametrize("answers", ["1931", 1931, [1931.0], np.array(["1931"]), np.array([1931])])
def test_answers_as_data_sets_give_them(answers):
    assert answer_labels(["in 1931", "in 1 or 9"], answers) == [True, False]


@pytest.mark.parametrize("answers", [None, [None], [float("nan")], [["nested"]], {"text": ["nan"]}])
def test_what_is_no_answer_is_refused(answers):
    with pytest.raises(InvalidInputError, match="string or a number"):
        holds_answer("none, nan, nested", answers)


def test_plain_english_is_normalised_as_the_benchmarks_do():
    words = ["The", "a", "An", "U.S.", "4,210", "O'Neill", "(tent)", "x-ray,", "theatre", "?"]
    rng = random.Random(0)
    for _ in range(500):
        text = "  ".join(["Go", *rng.choices(words, k=5), "on"])
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        expected = " ".join(re.sub(r"\b(?:an?|the)\b", "", bare).split())
        assert normalize(text) == expected
        assert holds_answer(f"So: {text}!", expected)
        assert holds_answer(expected, text)

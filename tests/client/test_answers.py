# ruff: noqa: RUF001
import random
import re
import string

import numpy as np
import pytest

from casi.answers import exact_match, holds_answer, normalize
from casi.errors import InvalidInputError


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("It had 4210 people.", "4,210 people"),
        ("It had 4,210 people.", "4210"),
        ("The US.", "U.S."),
        ("in the U.S. A year later", "US"),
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
        ("Vitamin A is in carrots", "vitamin A"),
        ("She was born in Málaga.", "Malaga"),
        ("Tromso and Lodz", "Tromsø and Łódź"),
        ("İSTANBUL'da", "Istanbul"),
        ("Росси\u0301я", "Россия"),
        ("ΑΘΗΝΑ", "Αθήνα"),
        ("Paris¹ is", "Paris"),
        ("in 1957² it", "1957"),
        ("Paris[12], France†", "Paris, France"),
        ("Lego™ bricks", "Lego"),
        ("40 km²", "40 km2"),
        ("H₂O", "H2O"),
        ("Pa\u00adris", "Paris"),
        ("Pa\u200bris", "Paris"),
        ("\ufeffNew\u200bYork\u200eis", "New York"),
        ("half \ud83d of Paris", "Paris"),
        (r'{"text": "in\nM\u00e1laga \ud83d\ude00"}', "Málaga"),
        ("AT&amp;T", "AT&T"),
        pytest.param(f"&#{'9' * 5000}; Paris", "Paris", id="endless entity"),
        ("It fell to −12 °C.", "-12°C"),
        ("COVID-19", "covid 19"),
        ("1931 - 1935", "1931–1935"),
        ("in 1999/2000", "2000"),
        ("2½ cups", "2 1/2"),
        ("in C++.", "C++"),
        ("in F♯ minor", "F# minor"),
        ("分别是1999，2003。", "1999"),
        ("大桥于 1957 年通车。", "1957年"),
        ("气温为-12度", "-12"),
        ("由NASA发射", "NASA"),
        ("ｶﾞｽの会社", "ガス"),
        ("ＡＢＣ１２３", "abc123"),
        ("เมืองหลวงคือกรุงเทพมหานคร", "กรุงเทพ"),
        ("រាជធានីភ្នំពេញជា", "ភ្នំពេញ"),
        ("ရန်ကုန်မြို့သည်", "ရန်ကုန်"),
        ("그 다리는 부산에 있다.", "부산"),
        ("NASA는 1957년에", "NASA"),
        ("NASA는 1957년에", "1957년"),
        ("ولد بمصر", "مصر"),
        ("سافر للقاهرة", "القاهرة"),
        ("مُحَمَّد", "محمد"),
        ("عام ١٩٥٧", "1957"),
        ("הוא נולד בירושלים", "ירושלים"),
        ("ובבית הלבן", "הבית הלבן"),
        ("ב-1948", "1948"),
        ("የኢትዮጵያን", "ኢትዮጵያ"),
        ("சென்னையில்", "சென்னை"),
        ("কলকাতার", "কলকাতা"),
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
        ("It rose to 12 degrees.", "-12"),
        ("It fell to -12 degrees.", "12"),
        ("1931-12", "-12"),
        ("in B♯ major", "B♭ major"),
        ("Symphony in B♭", "Symphony in B"),
        ("written in C#", "C++"),
        ("written in C++", "in C"),
        ("½", "12"),
        ("½", "2"),
        ("10²", "102"),
        ("1,5", "15"),
        ("£5", "€5"),
        ("Paris[1]", "1"),
        ("мой", "мои"),
        ("ガス", "カス"),
        ("부산", "부사"),
        ("부산물", "부산"),
        ("남부산", "부산"),
        ("مصرف", "مصر"),
        ("कमल", "कम"),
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


@pytest.mark.parametrize(
    "answers",
    [
        ("B♭ major", "B♯ major", "B major"),
        ("12", "-12", "½", "1.2", "1-2", "1:2", "1²", ".12", "<12", ">12", "12+", "€12", "£12"),
        ("C", "C++", "C#", "C+", "C-"),
        ("Vitamin", "Vitamin A"),
    ],
)
def test_different_answers_stay_apart(answers):
    assert len(set(map(normalize, answers))) == len(answers)


def test_any_answer_is_found_in_a_sentence_that_quotes_it():
    pieces = [*"aAbé12.,-/+#'½²♭€北ガ부مהก\u0301\u200b", " ", " the ", "U.S."]
    rng = random.Random(0)
    for _ in range(3000):
        answer = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        text = f"{'They said ' * rng.randrange(30)}{answer}{' twice. Слово' * rng.randrange(30)}"
        assert holds_answer(text, answer) == bool(normalize(answer)), text


@pytest.mark.parametrize(
    "answers",
    [
        {"target": ["1931"]},
        "1931",
        1931,
        [1931.0],
        np.array(["1931"]),
        np.array([1931]),
    ],
)
def test_answers_as_data_sets_give_them(answers):
    assert [holds_answer(text, answers) for text in ("in 1931", "in 1 or 9")] == [True, False]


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

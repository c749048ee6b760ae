import pytest

from casi import InvalidInputError
from casi.context import Passage, Question
from casi.context.questions import read_questions

GOOD = b'{"question": "Who?", "docs": [{"text": "a", "id": 7}, {"text": "b", "score": 1}]}'


def read(tmp_path, content):
    (tmp_path / "q.jsonl").write_bytes(content)
    return list(read_questions(tmp_path / "q.jsonl"))


def test_windows_files_blank_lines_and_extra_fields(tmp_path):
    entries = read(tmp_path, b"\xef\xbb\xbf" + GOOD + b"\r\n\r\n" + GOOD)
    assert [place[-6:] for place, _ in entries] == ["line 1", "line 3"]
    assert [question.passage_ids() for _, question in entries] == [["7", "2"]] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"question": "Who?"}', "`docs`"),
        (b'{"question": " ", "docs": []}', "question is empty"),
        (b'{"question": "Who?", "docs": [{"text": 1}]}', "docs[0].text"),
        (b'{"question": "Who?", "docs": [{"text": "", "id": 2}, {"text": ""}]}', "the id '2'"),
        (b'{"question": "caf\xe9", "docs": []}', "UTF-8"),
        (b"{", "one question on each line"),
    ],
)
def test_a_bad_line_spoils_only_itself(tmp_path, line, cause):
    (_, error), (_, question) = read(tmp_path, line + b"\n" + GOOD)
    assert isinstance(error, InvalidInputError)
    assert cause in str(error)
    assert question.question == "Who?"


def test_a_title_is_not_said_twice():
    assert Passage("Rome is old.", title="Rome").titled() == "Rome is old."
    assert Passage("It is old.", title="Rome").titled() == "Rome: It is old."


def test_the_fingerprint_follows_the_passages_and_not_the_gold_answers():
    question = Question("Who?", [Passage("a")])
    assert question.fingerprint() == Question("Who?", (Passage("a"),), ["x"]).fingerprint()
    assert question.fingerprint() != Question("Who?", [Passage("b")]).fingerprint()

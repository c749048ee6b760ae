import json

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
        (b"{", "not valid JSON"),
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


def one(tmp_path, **fields):
    [(_, question)] = read(tmp_path, json.dumps({"question": "When?", **fields}).encode())
    return question


@pytest.mark.parametrize(
    ("fields", "units"),
    [
        ({"docs": [], "answers": ["1931", ["1958", "'58"]]}, ["1931", ["1958", "'58"]]),
        ({"docs": [], "answers": 1931}, ["1931"]),
        ({"documents": [], "gold_answers": ["1931", "1958"]}, ["1931", "1958"]),  # RAMDocs
        ({"golden_answers": ["1931", "'31"]}, [["1931", "'31"]]),  # FlashRAG
        ({"golden_answers": [["1931"], ["1958"]]}, [["1931"], ["1958"]]),
        ({"golden_answers": [1], "choices": ["1931", "1958"]}, [["1958"]]),
        ({"ctxs": [], "answers": ["1931", "'31"]}, [["1931", "'31"]]),  # DPR
        (
            {"docs": [], "answers": None, "answer": "A long answer."}  # ALCE's ASQA
            | {"qa_pairs": [{"short_answers": ["1931", "'31"]}, {"short_answers": ["1958"]}]},
            [["1931", "'31"], ["1958"]],
        ),
        ({"docs": [], "answer": "A long answer.", "claims": ["x"], "qa_pairs": None}, None),
    ],
)
def test_gold_answers_of_each_layout(tmp_path, fields, units):
    assert one(tmp_path, **fields).answers == units


@pytest.mark.parametrize(
    "fields",
    [
        {"docs": [{"title": "Orla", "text": "It is old. It is long.", "score": float("nan")}]},
        {"documents": ["Orla: It is old. It is long."]},
        {"ctxs": [{"id": "7", "title": "Orla", "text": "It is old. It is long.", "score": "1"}]},
        {"output": {"retrieval_result": [{"id": "7", "contents": "Orla: It is old. It is long."}]}},
        {
            "metadata": {
                "context": {"title": ["Orla"], "sentences": [["It is old.", " It is long."]]}
            }
        },
        {"metadata": {"context": {"title": ["Orla"], "content": [["It is old.", "It is long."]]}}},
    ],
)
def test_passages_of_each_layout(tmp_path, fields):
    texts = [doc.titled() for doc in one(tmp_path, **fields).docs]
    assert texts == ["Orla: It is old. It is long."]


TWO = [{"question": text, "docs": [{"text": "a"}]} for text in ("Who?", "Why?")]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(TWO),
        json.dumps(TWO, indent=4),
        json.dumps(TWO, indent=0),
        "[" + ",\n".join(map(json.dumps, TWO)) + "\n]",
        "\n".join(json.dumps(each, indent=2) for each in TWO),
        json.dumps({"args": {}, "data": TWO}, indent=4),
    ],
)
def test_json_laid_out_in_any_way(tmp_path, text):
    assert [each.question for _, each in read(tmp_path, text.encode())] == ["Who?", "Why?"]


def test_errors_in_a_list_name_their_place(tmp_path):
    (place, error), (_, question) = read(tmp_path, json.dumps([{"docs": []}, TWO[0]]).encode())
    assert place.endswith("line 1, item 1")
    assert "`question`" in str(error)
    assert question.question == "Who?"
    [(place, error)] = read(tmp_path, b'[\n\n {"question": "Who?",\n "docs": [}\n]')
    assert place.endswith("line 4")
    assert "not valid JSON" in str(error)

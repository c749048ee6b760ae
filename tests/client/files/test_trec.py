import gzip

import pytest

import casi
from casi.files.trec import Collection

FILES = {
    "a.run": "1 Q0 d1 1 2.5 a\n1 Q0 007 2 1e-1 a\n2 Q0 d1 1 -3 a\n",
    "b.run": "1 Q0 d3 1 9 b\n3 Q0 d1 1 9 b\n",
    "qrels": "1 0 007 2\n1 0 d3 -2\n2 0 d1 1\n4 0 d1 1\n",
}
EXPECTED = {
    "1": [("a.run", ["d1", "007"], [2.5, 0.1], [0, 2]), ("b.run", ["d3"], [9], [0])],
    "2": [("a.run", ["d1"], [-3], [1]), ("b.run", [], [], [])],
    "3": [("a.run", [], [], []), ("b.run", ["d1"], [9], [0])],
}


@pytest.fixture
def read(tmp_path):
    def read(save=str.encode, **changed):
        for name, text in FILES.items():
            (tmp_path / name).write_bytes(save(changed.get(name.removesuffix(".run"), text)))
        return Collection.read([tmp_path / "a.run", tmp_path / "b.run"], tmp_path / "qrels")

    return read


def actions(collection):
    return {
        entry.id: [
            (each.key, each.keys, list(each.rank_scores), each.values)
            for each in entry.content.rollouts[0].actions
        ]
        for entry in collection.entries(casi.Options())
    }


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(" ", " \t").replace("\n", " \n\n").rstrip().encode(),
        lambda text: f"# made in 2027\n{text}".encode(),
    ],
)
def test_files_as_people_save_them(read, save):
    assert actions(read(save)) == EXPECTED


@pytest.mark.parametrize(
    "changed",
    [
        {"qrels": "query-id\tcorpus-id\tscore\n1\t007\t2\n2\td1\t1\n"},
        {"qrels": "1\t007\t2\n2\td1\t1\n2\td1\t1\n"},
        {"qrels": "1\t007\t2.0\n2\td1\t1.0\n"},
        {"qrels": "topic iteration document grade\n" + FILES["qrels"]},
        {"a": "qid Q0 docno rank score tag\n" + FILES["a.run"]},
    ],
)
def test_beir_qrels_and_header_rows(read, changed):
    assert actions(read(**changed)) == EXPECTED


def test_topics_that_some_file_lacks_are_stated(read):
    assert list(read().gaps()) == [
        "Topics missing from a.run, whose action is empty there: 1.",
        "Topics missing from b.run, whose action is empty there: 1.",
        "Topics missing from the qrels, kept with a value of 0: 1.",
        "Topics of the qrels that are in no run, left out: 1.",
    ]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"a": "1 Q0 d1 1 2 a\n\n1 Q0 d2 2\n"}, "a.run, line 3: .*4 columns"),
        ({"b": "1 Q0 d1 1 2,5 b\n"}, "b.run, line 1: .*'2,5'"),
        ({"b": "1 Q0 d1 1 nan b\n"}, "b.run, line 1: .*not finite"),
        ({"b": "\n"}, "b.run: found no line"),
        ({"b": "001 Q0 d1 1 2 b\n"}, "b.run has no topic in common.*'001' and '1'"),
        ({"qrels": "1 0 d1 high\n"}, "qrels, line 1: .*'high'"),
        ({"qrels": "q1\td1\thigh\nq1\td2\t1\n"}, "qrels, line 1: .*'high'"),
        ({"qrels": "query-id score corpus-id\n1 2 7\n"}, "qrels, line 1: .*in that order"),
        ({"qrels": "1 0 d1 1\n1 0 2\n"}, "qrels, line 2: .*3 columns"),
        ({"qrels": "1 0 d1 1\n1 0 d1 2\n"}, "qrels, line 2: .*grade 2, but 1"),
        ({"qrels": FILES["a.run"]}, "qrels, line 1: expected topic, iteration"),
        ({"a": "1 Q0 dé 1 2 a\n", "save": lambda text: text.encode("latin-1")}, "line 1: .*UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_cause(read, changed, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        read(**changed)

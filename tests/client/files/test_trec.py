import gzip
import json
import random

import pytest
import pytrec_eval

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
        for entry in collection.entries(casi.Options(fusion="rrf"))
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
        {"qrels": "Query Id\tCorpus Id\tScore\n1\t007\t2\n2\td1\t1\n"},
        {"qrels": "qid, docno, grade\n1, 007, 2\n2, d1, 1\n"},
        {"qrels": "1\t007\t2.0\n2\td1\t1.0\n"},
        {"qrels": "topic iteration document grade\n" + FILES["qrels"]},
        {"qrels": "query-id score corpus-id\n1 2 007\n2 1 d1\n"},
        {"qrels": '\n{"1": {"007": 2, "d3": -1},\n "2": {"d1": 1.0}, "4": {}}'},
        {"a": '{"1": {"007": 0.1, "d1": 2.5}, "2": {"d1": -3}}'},
        {"a": "qid Q0 docno rank score tag\n" + FILES["a.run"]},
        {"a": ",qid,docno,score\n0,1,d1,2.5\n1,1,007,0.1\n2,2,d1,-3\n"},
        {"qrels": '"1"\t"007"\t2\n"2"\t"d1"\t1\n'},
        {"a": FILES["a.run"].replace("\n", " 0.25 more\n")},
        {"a": FILES["a.run"].replace("-3 a", "-3 a late")},
        {"a": "a b c d e f\n" + FILES["a.run"]},
        {"a": "qid Q0 docno score rank tag\n1 Q0 d1 2.5 1 a\n1 Q0 007 .1 2 a\n2 Q0 d1 -3 1 a"},
        {"a": "Doc_ID Query_ID rank distance\nd1 1 1 -2.5\n007 1 2 -.1\nd1 2 1 3"},
        {"a": "1\td1\t2.5\n1\t007\t0.1\n2\td1\t-3\n"},
    ],
)
def test_other_layouts(read, changed):
    assert actions(read(**changed)) == EXPECTED


@pytest.mark.parametrize("header", ["", "qid\tpid\trank\n"])
def test_ms_marcos_third_column_is_a_rank(read, header):
    collection = read(b=header + "1\t7\t1\n1\t9\t3\n1\t8\t2\n")
    assert actions(collection)["1"][1][1:3] == (["7", "8", "9"], [-1, -2, -3])


@pytest.mark.parametrize("header", ["", "query-id\tcorpus-id\tscore\n"])
@pytest.mark.parametrize("id", ['"Heroes"_(album)', '"Heroes"', '<dbpedia:12"_single>'])
def test_beirs_quoted_ids_match_a_runs(read, header, id):
    quoted = id.replace('"', '""')
    collection = read(a=f"1 Q0 {id} 1 2 a\n", qrels=f'{header}1\t"{quoted}"\t2\n')
    assert actions(collection)["1"][0] == ("a.run", [id], [2], [2])


def test_a_grade_may_be_a_fraction(read):
    assert actions(read(qrels="1 0 d1 0.25\n"))["1"][0][3] == [0.25, 0]


def test_a_reranked_run_may_keep_its_old_ranks(read):
    lines = [f"1 Q0 d{rank} {rank} {score} x\n" for rank, score in enumerate([0.2, 0.7, 0.9, 0.5])]
    assert actions(read(b="".join(lines)))["1"][1][1] == ["d2", "d1", "d3", "d0"]


def test_scores_that_are_compared_across_runs_are_left_as_they_are(read):
    entry = next(read(b="1 Q0 x 1 9 b\n1 Q0 y 2 9 b\n").entries(casi.Options(fusion="none")))
    assert list(entry.content.rollouts[0].actions[1].rank_scores) == [9, 9]


@pytest.mark.parametrize("fusion", ["rrf", "max", "none"])
def test_a_runs_ndcg_is_trec_evals_whatever_its_ties(server, tmp_path, fusion):
    rng = random.Random(0)
    scores = [0, 1, 1 + 1e-9, 1 - 1e-9, -2.5, 1e-60, 1e60, 1e70, 2**24, 2**24 + 1]
    ids = [*map(str, range(5, 15)), "B", "a", "é", "d-1", "d10"]
    run = {str(t): {d: rng.choice(scores) for d in rng.sample(ids, 14)} for t in range(40)}
    qrels = {topic: {d: rng.randint(0, 3) for d in rng.sample(ids, 12)} for topic in run}
    lines = [f"{t} Q0 {d} 0 {score} x\n" for t in run for d, score in run[t].items()]
    (tmp_path / "run").write_text("".join(rng.sample(lines, len(lines))))
    (tmp_path / "qrels").write_text(json.dumps(qrels))
    theirs = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10"}).evaluate(run)
    collection = Collection.read([tmp_path / "run"], tmp_path / "qrels")
    with casi.Client(server.address) as client:
        for entry in collection.entries(casi.Options(fusion=fusion, discount="dcg")):
            ndcg = client.values(entry.content) / client.values(collection.ideal(entry.content))
            assert ndcg[0] == pytest.approx(theirs[entry.id]["ndcg_cut_10"], abs=1e-12)


def test_a_run_with_no_judged_document_is_named(read):
    assert "No document of b.run is in the qrels" in str(list(read(b="1 x 1\n").gaps()))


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
        ({"qrels": "1 0 7 1\n1 0 d3.0 1\n"}, r"no document in common.*'007'\].*\['7'"),
        ({"qrels": "qid docno rank\n1 d1 1\n"}, "qrels, line 1: .*no column holds the grades"),
        ({"qrels": '{"1": {"d1": "high"}}'}, "qrels: expected one JSON object"),
        ({"qrels": '{"1": {"d1": "nan"}}'}, "qrels: .*not finite"),
        ({"b": '{"actions": []}'}, "b.run: .*without --qrels"),
        ({"b": "1 Q0 a 1 0.1 x\n1 Q0 c 3 0.9 x\n1 Q0 b 2 0.5 x\n"}, "b.run: .*as distances do"),
        ({"b": "1 Q0 a 9 1 x\n1 Q0 b 7 2 x\n"}, "b.run: its fifth column looks like ranks"),
        ({"b": "1 Q0 b 0.5 2 x\n1 Q0 a 0.7 1 x\n"}, "b.run: its fifth column looks like ranks"),
        ({"b": "1 a 0.1\n1 b 0.5\n"}, "b.run: its third column could be"),
        ({"b": "1 a 9\n1 b 4\n"}, "b.run: its third column could be"),
        ({"b": "1 a 2871\n1 b 5010\n1 c 3412\n"}, "b.run: its third column could be"),
        ({"b": "1 a 1\n1 b 7\n1 c 4\n"}, "b.run: its third column could be"),
        ({"b": "1 a 20\n1 b 21\n"}, "b.run: its third column could be"),
        ({"b": "1 Q0 my doc 1 2.5 b\n"}, "b.run, line 1: .*7 columns"),
        ({"b": "1 a 1\n1 b 1\n"}, "b.run: its third column could be"),
        ({"b": "docno Q0 x y z tag\n"}, "b.run, line 1: .*header is not understood"),
        ({"b": "1 a 1 9.5\n"}, "b.run, line 1: .*4 columns"),
        ({"qrels": "1 0 d1 1\n1 0 2\n"}, "qrels, line 2: .*3 columns"),
        ({"qrels": "1 0 d1 1\n1 0 d1 2\n"}, "qrels, line 2: .*grade 2, but 1"),
        ({"qrels": FILES["a.run"]}, "qrels, line 1: expected topic, iteration"),
        ({"a": "1 Q0 dé 1 2 a\n", "save": lambda text: text.encode("latin-1")}, "line 1: .*UTF-8"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_cause(read, changed, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        read(**changed)

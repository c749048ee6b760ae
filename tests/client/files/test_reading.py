import gzip
import json
import math
from pathlib import Path

import pytest

import casi
from casi.files import group_to_json, json_files, read_entries, read_groups


def data(id, **candidate):
    candidates = [
        {"key": "d", "rank_score": 1, "value": 2},
        {"key": 7, "rank_score": 0, "value": -1.5} | candidate,
    ]
    rollout = {"advantage": 1, "actions": [{"key": 'é "q"', "candidates": candidates}]}
    return {"id": id, "rollouts": [rollout]}


def group(id):
    action = casi.Action('é "q"', ["d", 7], [1, 0], [2, -1.5])
    return casi.Group([casi.Rollout([action], 1)], id=id)


ALL = [data("a"), data(2), data("c")]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in ALL)
LAYOUTS = {
    "lines": LINES,
    "no last newline": LINES.rstrip(),
    "blank lines": "\n \n" + LINES.replace("\n", "\n\t\n"),
    "list": json.dumps(ALL),
    "indented list": json.dumps(ALL, indent="\t"),
    "list, a group a line": "[\n" + ",\n".join(LINES.splitlines()) + "\n]",
    "a rollout a line": LINES.replace('"rollouts": [', '"rollouts": [\n').replace("]}\n", "\n]}\n"),
    "joined": LINES.replace("\n", "\n\ufeff"),
    "as jq prints": "\n".join(json.dumps(each, indent=2) for each in ALL),
}
SAVINGS = {
    "plain": str.encode,
    "byte-order mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "groups"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_groups(path))

    return read


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("saving", SAVINGS)
def test_files_as_people_save_them(read, layout, saving):
    assert read(SAVINGS[saving](LAYOUTS[layout])) == [group("a"), group("2"), group("c")]


def test_a_snapshot_is_one_rollout_with_advantage_0(read):
    (snapshot,) = read(json.dumps({"actions": data("")["rollouts"][0]["actions"]}, indent=1))
    assert snapshot.rollouts == [casi.Rollout(group("").rollouts[0].actions, 0)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (json.dumps(data("b", value="3")), ["group 'b'", "candidates[1].value", "`str`"]),
        (json.dumps(data("b", score=3)), ["group 'b'", "unknown field `score`"]),
        (json.dumps(data("b", key=1.5)), ["candidates[1].key", "`float`"]),
        (json.dumps(data("b", key=True)), ["candidates[1].key", "`bool`"]),
        (json.dumps(data("b", value=None)), ["rollout 0, action 0", "candidate 7 has no value"]),
        (json.dumps(data("b", payload="!")), ["payload", "base64"]),
        (json.dumps(data("b") | {"options": {"topk": 1}}), ["topk", "top_k"]),
        (json.dumps(data("b") | {"actions": []}), ["either `rollouts`"]),
        (json.dumps(data("b"))[:50], ["not valid JSON"]),
        (json.dumps(data("b") | {"\ud800": 1}), []),
        pytest.param(json.dumps(data("b", value=10**400)), ["candidates[1].value"], id="vast"),
        ("7", ["Expected `object`"]),
        pytest.param('{"id":' + "[" * 100_000, ["not valid JSON"], id="deep"),
        pytest.param('{"id":' + "9" * 5000 + "}", [], id="long number"),
        (json.dumps(data("b"), ensure_ascii=False).encode("latin-1"), ["UTF-8"]),
    ],
)
def test_a_bad_line_spoils_only_itself(read, line, words):
    line = line if isinstance(line, bytes) else line.encode()
    good = json.dumps(data("a")).encode()
    before, error, after = read(b"\n".join([good, b"", line, good]))
    assert before == after == group("a")
    assert isinstance(error, casi.InvalidInputError)
    assert all(word in str(error) for word in ["groups, line 3", *words]), error


@pytest.mark.parametrize("length", range(1, 40))
def test_a_first_line_cut_short_spoils_only_itself(read, length):
    error, *rest = read(LINES[:length] + "\n" + LINES)
    assert "line 1" in str(error)
    assert rest == [group("a"), group("2"), group("c")]


def test_a_first_line_without_its_start_spoils_only_itself(read):
    error, *rest = read(LINES[20:])
    assert "line 1" in str(error)
    assert rest == [group("2"), group("c")]


def test_a_record_of_format_1_reads_and_is_written_as_it_was():
    """The first release wrote the sample."""
    sample = Path(__file__).with_name("groups-format-1.jsonl")
    first, second = read_groups(sample)
    assert (first.id, first.query, first.options.top_k) == ("step-3/q17", "靴", 2)
    assert first.rollouts[0].actions[0] == casi.Action(
        "a", ["d1", 4], [9, 0.5], [2, -1], ["é", None], [b"\0\xff", None]
    )
    assert math.isnan(second.rollouts[0].reward)
    assert [group_to_json(first), group_to_json(second)] == sample.read_bytes().splitlines()


def test_a_bad_group_in_a_list_spoils_only_itself(read):
    before, error, number, after = read(json.dumps([data("a"), data("b", value=[]), 5, data("c")]))
    assert (before, after) == (group("a"), group("c"))
    assert "line 1, item 2, group 'b'" in str(error)
    assert "Expected `object`" in str(number)


def test_broken_json_in_a_list_is_placed_by_its_line(read):
    text = "\n\n" + LAYOUTS["indented list"].replace('"id": 2,', '"id": 2;')
    line = text.splitlines().index('\t\t"id": 2;') + 1
    assert f"line {line}: not valid JSON before ';" in str(*read(text))
    assert f"line {line}: not UTF-8" in str(*read(text.replace(";", "é").encode("latin-1")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES.encode("utf-16"), "save the file as UTF-8"),
        ("1 Q0 d 1 0.5 run\n" * 100, "needs --qrels"),
        ("1\t7\t1\n" * 100, "needs --qrels"),
        ("qid Q0 docno rank score tag\n1 Q0 d 1 0.5 run\n", "needs --qrels"),
        (json.dumps({"1": {"d": 0.5}}, indent=1), "needs --qrels"),
        ("Dear reader\n", "neither JSON nor a table"),
        (b"PK\x03\x04\xff", "Excel workbook; save it as CSV"),
        (b"PAR1\xff", "not a whole Parquet file"),
        (gzip.compress(LINES.encode())[:30], "cannot be read"),
    ],
)
def test_another_kind_of_file_gets_one_error(read, content, cause):
    (error,) = read(content)
    assert cause in str(error)


def test_a_missing_file_is_an_error_and_an_empty_one_has_no_groups(read, tmp_path):
    (error,) = read_groups(tmp_path / "missing")
    assert "missing: cannot be read" in str(error)
    assert read("") == read("\n") == read("[]") == []


def test_a_line_past_the_limit_is_refused_unless_it_is_a_list(read, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_LINE_CHARACTERS", 1000)
    error, after = read(json.dumps(data("b", text="x" * 2000)) + "\n" + json.dumps(data("a")))
    assert "at most 1,000 characters" in str(error)
    assert after == group("a")
    assert read(json.dumps([data("a")] * 20)) == [group("a")] * 20


def test_json_lines_are_read_lazily(tmp_path):
    path = tmp_path / "groups"
    path.write_text(LINES * 2000)
    assert next(read_entries(path)).progress < path.stat().st_size / 3

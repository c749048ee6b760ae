import csv
import gzip
import subprocess
import sys

import pandas as pd
import pytest

from casi.files import read_groups
from tests.client.files.tables import as_json, shuffled_rows, some_groups

GROUPS = some_groups(0)
BINARY = pd.DataFrame(shuffled_rows(GROUPS))
FRAME = BINARY.assign(payload=BINARY.payload.str.decode("utf-8"))
CSV = FRAME.to_csv(index=False)
SAVINGS = {
    "csv": CSV.encode(),
    "with pandas' index": FRAME.to_csv().encode(),
    "tsv": FRAME.to_csv(sep="\t", index=False).encode(),
    "quoted tsv": FRAME.to_csv(sep="\t", index=False, quoting=csv.QUOTE_ALL).encode(),
    "gzip": gzip.compress(CSV.encode()),
    "byte-order mark and CRLF": FRAME.to_csv(index=False, lineterminator="\r\n").encode(
        "utf-8-sig"
    ),
    "decimal commas": FRAME.to_csv(sep=";", decimal=",", index=False).encode(),
    "tabs and decimal commas": FRAME.to_csv(sep="\t", decimal=",", index=False).encode(),
    "title and empty rows": f"Step 3\n\n{CSV}\n{',' * 13}\n \n".encode(),
    "capitals": FRAME.rename(columns={"key": "KEY", "rank_score": " Rank Score"})
    .to_csv(index=False)
    .encode(),
    "parquet": BINARY.to_parquet(row_group_size=100),
    "gzipped parquet": gzip.compress(BINARY.to_parquet()),
}
HEADER = "group,rollout,action,key,rank_score,value\n"
TABS, SEMICOLONS = HEADER.replace(",", "\t"), HEADER.replace(",", ";")


@pytest.fixture
def read(tmp_path):
    def read(content, **columns):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_groups(path, **columns))

    return read


@pytest.mark.parametrize("saving", SAVINGS)
def test_tables_as_people_save_them(read, saving):
    assert as_json(read(SAVINGS[saving], context="user")) == as_json(GROUPS)


@pytest.mark.parametrize("saving", ["gzip", "parquet", "gzipped parquet"])
def test_a_table_may_come_through_a_pipe(saving):
    program = "import casi.files; print(*[g.id for g in casi.files.read_groups('-')])"
    ids = subprocess.check_output([sys.executable, "-c", program], input=SAVINGS[saving])
    assert ids.decode().split() == [group.id for group in GROUPS]


def test_a_folder_of_parquet_files_is_one_table(tmp_path):
    BINARY.to_parquet(tmp_path, partition_cols=["rollout"])
    (tmp_path / "_SUCCESS").touch()
    assert as_json(read_groups(tmp_path, context="user")) == as_json(GROUPS)
    (tmp_path / "notes.txt").write_text("Dear reader")
    assert "one table's Parquet files" in str(*read_groups(tmp_path))


def test_a_column_that_only_later_parquet_files_have_is_read(tmp_path):
    rows = {"rollout": 0, "action": ["a", "b"], "key": "d", "rank_score": 1.0, "value": 1}
    later = {"group": "g2", "turn": [0, 1], "value": 0.5}
    pd.DataFrame(rows | {"group": "g1"}).to_parquet(tmp_path / "0.parquet")
    pd.DataFrame(rows | later).to_parquet(tmp_path / "1.parquet")
    actions = [action for group in read_groups(tmp_path) for action in group.rollouts[0].actions]
    assert [(each.turn, *each.values) for each in actions] == [
        (None, 1),
        (None, 1),
        (0, 0.5),
        (1, 0.5),
    ]


def test_seven_and_seven_point_nought_are_one_label(read):
    [group] = read(HEADER + "3,7,1,5,2,1\n3.0,7.0,1.0,6.0,1,1\n")
    [rollout] = group.rollouts
    assert [(group.id, each.key, each.keys) for each in rollout.actions] == [("3", "1", ["5", "6"])]


@pytest.mark.parametrize("mark", ",.")
def test_other_numbers_show_which_mark_is_decimal(read, mark):
    [group] = read(SEMICOLONS + f"g;0;a;x;1{mark}250;0{mark}5\n")
    assert list(group.rollouts[0].actions[0].rank_scores) == [1.25]


@pytest.mark.parametrize("is_quoted", [False, True])
@pytest.mark.parametrize(
    "queries",
    [
        ['"trail shoes"'],
        ['"trail shoes" sale', '"red" OR "blue"'],
        ['"red, wide"', '"trail shoes"'],
        ['"Oh', 'no"'],
        ['12" boots', '"never closed'],
    ],
)
def test_a_query_in_a_tsv_keeps_its_own_quotation_marks(read, queries, is_quoted):
    cells = ['"' + each.replace('"', '""') + '"' if is_quoted else each for each in queries]
    [group] = read(TABS + "".join(f"g\t{n}\t{cell}\tx\t1\t1\n" for n, cell in enumerate(cells)))
    assert [rollout.actions[0].key for rollout in group.rollouts] == queries


def test_without_arrow_the_message_names_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "casi[tables]" in str(*read(CSV))


def test_cells_as_people_type_them(read):
    [group] = read(HEADER + "g, 0, a, x, 1E1, True\ng,0,a\xa0,y,+.5,FALSE\ng,0,b,,NA,null\n")
    found, empty = group.rollouts[0].actions
    assert (found.keys, *found.rank_scores, *found.values) == (["x", "y"], 10, 0.5, 1, 0)
    assert (empty.key, len(empty.keys)) == ("b", 0)


def test_a_missing_label_is_named_by_the_row_that_a_spreadsheet_shows(read):
    group, error = read(f'Title\n{HEADER}g,0,"a\nb",x,1,1\n\nh,0,a,x,2,1\nh,0,a,y,1,\n')
    assert group.id == "g"
    assert "log, row 6, group 'h': the value is missing" in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "g,0,a,x,1,1\ng,0,a,b,y,1,1\n", "row 3 has 7 cells, where the header has 6"),
        ((HEADER + "g,0,a,x,1,1\ng,0,a,é,1,1\n").encode("latin-1"), "row 3 is not UTF-8"),
        (HEADER + 'g,0,"a,x,1,1\n' + "g,0,a,x,1,1\n" * 10**6, "quotation mark is never closed"),
        (TABS + 'g\t0\t"red, wide"\tx\t1\t1\n', "could be the text's own, or a spreadsheet's"),
        (SEMICOLONS + "g;0;a;x;1,250;1\ng;0;a;y;900;0\n", "row 2: '1,250' in column 'rank_score'"),
        (SEMICOLONS + "g;0;a;x;900;1\ng;0;a;y;1.250;0\n", "row 3: '1.250'"),
        (SEMICOLONS + "g;0;a;x;1.250;0,5\n", "row 2: '1.250'"),
        (SEMICOLONS + "g;0;a;x;1,250;0.5\n", "row 2: '1,250'"),
        (HEADER.replace("value", "key"), "2 columns are called 'key'"),
        ("qid,sample,docid\n1,2,3\n", "no column 'group' among ['qid', 'sample', 'docid']"),
        (gzip.compress(CSV.encode())[:-100], "cannot be read"),
        (SAVINGS["parquet"][:-100], "not a whole Parquet file"),
    ],
    ids=lambda each: each[:20],
)
def test_a_file_that_cannot_be_read_gets_one_error(read, content, message):
    [error] = read(content)
    assert "log: " in str(error)
    assert message in str(error)


def test_a_header_alone_has_no_groups(read):
    assert read(HEADER) == read(BINARY[:0].to_parquet()) == []

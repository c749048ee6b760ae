import gzip
import subprocess
import sys

import pandas as pd
import pytest

from casi.files import read_groups, table_files
from tests.client.files.tables import as_json, shuffled_rows, some_groups

GROUPS = some_groups(0)
BINARY = pd.DataFrame(shuffled_rows(GROUPS))
FRAME = BINARY.assign(payload=BINARY.payload.str.decode("utf-8"))
CSV = FRAME.to_csv(index=False)
SAVINGS = {
    "csv": CSV.encode(),
    "with pandas' index": FRAME.to_csv().encode(),
    "tsv": FRAME.to_csv(sep="\t", index=False).encode(),
    "gzip": gzip.compress(CSV.encode()),
    "byte-order mark and CRLF": FRAME.to_csv(index=False, lineterminator="\r\n").encode(
        "utf-8-sig"
    ),
    "decimal commas": FRAME.to_csv(sep=";", decimal=",", index=False).encode(),
    "title and empty rows": f"Step 3\n\n{CSV}\n{',' * 13}\n \n".encode(),
    "capitals": FRAME.rename(columns={"key": "KEY", "rank_score": " Rank Score"})
    .to_csv(index=False)
    .encode(),
    "parquet": BINARY.to_parquet(row_group_size=100),
    "gzipped parquet": gzip.compress(BINARY.to_parquet()),
}
HEADER = "group,rollout,action,key,rank_score,value\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **columns):
        path = tmp_path / "log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(read_groups(path, **columns))

    return read


@pytest.mark.parametrize("saving", SAVINGS)
def test_tables_as_people_save_them(read, saving, monkeypatch):
    monkeypatch.setattr(table_files, "MAX_ROW_BYTES", 4096)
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


def test_cells_as_people_type_them(read):
    [group] = read(HEADER + "g, 0, a, x, 1E1, True\ng,0,a,y,+.5,FALSE\ng,0,b,,NA,null\n")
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
        (HEADER + "g,0,a,x,1,high\n" * 2000, "rows cannot be read, the first being row 2: 'high'"),
        (HEADER + 'g,0,"a,x,1,1\n' + "g,0,a,x,1,1\n" * 10**6, "quotation mark is never closed"),
        (
            'group,rollout,action,key,note\ng,0,a,x,"Oh\ng,0,a,y,No"\n'.replace(",", "\t"),
            "row 2 opens a quotation mark",
        ),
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
    assert read(HEADER) == []

import contextlib
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import casi
from casi.files import read_groups
from casi.tokens import Completion, tagged
from casi.trainers import CreditedAction, Shaper, read_record

ACTIONS = [casi.Action("good", ["d1"], [2.0], [3.0]), casi.Action("跑", ["d2"], [1.0], [-1.0])]
BOTH = Completion(["good", "跑"], np.array([0, 1]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "groups.jsonl"


def job(client, path, *ids, resume=None):
    shaper = Shaper(
        client, tagged("search"), options=casi.Options(method="shapley"), trust=1.0, record=path
    )
    if resume:
        shaper.record.rewind(*resume)
    for id in ids:
        shaper.shape([casi.Group([casi.Rollout(ACTIONS, 0.5)], id=id)], [BOTH])


def ids(path):
    recorded = [group.id for group in read_groups(path)]
    assert [each.group.id for each in read_record(path)] == recorded
    return recorded


def test_each_actions_credit_is_read_back_beside_its_group(client, path):
    job(client, path, "train-3/0", "eval-4/0", "mine")
    first, *_ = recorded = list(read_record(path))
    assert [(each.split, each.step) for each in recorded] == [
        ("train", 3),
        ("eval", 4),
        (None, None),
    ]
    assert first.actions == [
        [CreditedAction("good", None, 3, 0.7), CreditedAction("跑", None, -1, 0.3)]
    ]
    assert first.group.rollouts[0].actions == ACTIONS


def test_a_resumed_job_takes_out_the_steps_that_it_repeats_and_loses_nothing(client, path):
    job(client, path, "train-0/0", "eval-1/0", "train-1/0", "eval-2/0", "train-2/0")
    with path.open("ab") as file:
        file.write(b'{"id":"train-3/0","rollouts":[{"adv')
    job(client, path, "train-1/0", resume=("train", 1))
    assert ids(path) == ["train-0/0", "eval-1/0", "train-1/0"]
    *abandoned, torn = read_groups(path.with_name("groups.abandoned.jsonl"))
    assert [group.id for group in abandoned] == ["train-1/0", "eval-2/0", "train-2/0"]
    assert isinstance(torn, casi.InvalidInputError)
    job(client, path, resume=("eval", 1))
    assert ids(path) == ["train-0/0"]
    abandoned = list(read_record(path.with_name("groups.abandoned.jsonl")))
    assert [each.step for each in abandoned] == [1, 2, 2, 1, 1]
    assert {each.actions[0][0].credit for each in abandoned} == {3}


def test_a_new_job_appends_even_after_half_a_line(client, path):
    job(client, path, "train-0/0")
    for torn in path, path.with_name("groups.credit.jsonl"):
        torn.write_bytes(torn.read_bytes() + b'{"id":"tr')
    job(client, path, "train-0/0")
    assert [each.step for each in read_record(path)] == [0, 0]


def test_credit_is_never_paired_with_another_group(client, path):
    job(client, path, "train-0/0", "train-1/0")
    path.write_bytes(path.read_bytes().splitlines()[1])
    with pytest.raises(casi.InvalidInputError, match=r"group 'train-0/0'.*changed since"):
        list(read_record(path))
    path.unlink()
    with pytest.raises(casi.InvalidInputError, match="no record at"):
        list(read_record(path))
    job(client, path, "train-5/0")
    assert ids(path) == ["train-5/0"]


def test_a_line_that_was_changed_is_not_taken_for_an_unfinished_one(client, path):
    job(client, path, "train-0/0")
    credit = path.with_name("groups.credit.jsonl")
    credit.write_text(credit.read_text(encoding="utf-8"), encoding="utf-8-sig")
    with pytest.raises(casi.InvalidInputError, match=r"credit\.jsonl, line 1: JSON is malformed"):
        list(read_record(path))


@contextlib.contextmanager
def disk_full_after(size):
    """Python ignores SIGXFSZ, so a write past the limit raises an OSError."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_costs_only_its_steps_and_is_logged(client, path, caplog):
    job(client, path, "train-0/0")
    with disk_full_after(path.stat().st_size + 20):
        job(client, path, "train-1/0")
    assert f"{path} lacks this step's 1 groups: OSError" in caplog.text
    job(client, path, "train-2/0")
    assert ids(path) == ["train-0/0", "train-2/0"]


def test_a_resumed_job_that_cannot_move_its_steps_leaves_them(client, path, caplog):
    job(client, path, "train-0/0", "train-1/0")
    with disk_full_after(20):
        job(client, path, resume=("train", 1))
    assert "keeps the steps from 1 on" in caplog.text
    assert ids(path) == ["train-0/0", "train-1/0"]
    assert ids(path.with_name("groups.abandoned.jsonl")) == []


@pytest.mark.parametrize("name", ["groups.jsonl", "groups.credit.jsonl"])
def test_a_file_that_cannot_be_opened_stops_nothing(client, path, caplog, name):
    job(client, path, "train-0/0")
    path.with_name(name).unlink()
    path.with_name(name).mkdir()
    job(client, path, "train-1/0", resume=("train", 0))
    assert "lacks this step's" in caplog.text


@pytest.mark.parametrize(
    ("version", "first"),
    [
        ("0.1.0", CreditedAction("good", None, None, None)),
        ("0.2.0", CreditedAction("good", None, 3, 0.7)),
    ],
)
def test_an_earlier_versions_record_opens_and_is_resumed(client, path, version, first):
    shutil.copytree(Path(__file__).with_name(f"record-{version}"), path.parent, dirs_exist_ok=True)
    assert [(each.step, each.actions[0][0]) for each in read_record(path)] == [
        (0, first),
        (1, first),
    ]
    job(client, path, "train-1/1", resume=("train", 1))
    assert ids(path) == ["train-0/0", "train-1/1"]
    [abandoned] = read_record(path.with_name("groups.abandoned.jsonl"))
    assert (abandoned.group.id, abandoned.actions[0][0]) == ("train-1/0", first)


def test_another_kind_of_file_is_refused(path):
    path.write_text("group,rollout,action\n")
    with pytest.raises(casi.InvalidInputError, match="is not a record"):
        list(read_record(path))

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest

from casi import CasiError, InvalidInputError
from casi.context import Passage, Plan, Question, Round
from casi.context.journal import Journal
from casi.context.questions import read_questions

QUESTION = Question("Who?", [Passage("a")], id="q")


class Counting:
    """Stands in for the loop, and counts the rounds that it had to write."""

    written = 0

    def stream(self, question, plan, done):
        for number in range(len(done), plan.rounds):
            self.written += 1
            yield Round(f"é\n{number}", ["1"], [0.1], [], [], 0.5)


def run(path, plan, question=QUESTION, seed=0):
    loop = Counting()
    return list(Journal(path, {"seed": seed}).rounds(loop, question, plan)), loop.written


def test_a_run_cut_at_any_byte_resumes_to_the_same_file(tmp_path):
    path = tmp_path / "out.jsonl"
    rounds, _ = run(path, Plan(rounds=2))
    whole = path.read_bytes()
    for cut in range(len(whole) + 1):
        path.write_bytes(whole[:cut])
        assert run(path, Plan(rounds=2)) == (rounds, 2 - whole[:cut].count(b"\n"))
        assert path.read_bytes() == whole


def test_only_new_work_is_done(tmp_path):
    path = tmp_path / "out.jsonl"
    three, _ = run(path, Plan(rounds=3))
    assert run(path, Plan(rounds=2)) == (three[:2], 0)
    assert run(path, Plan(rounds=4))[1] == 1
    assert run(path, Plan(k=2, rounds=3))[1] == 3
    assert run(path, Plan("mmr", rounds=3))[1] == 3
    assert run(path, Plan(rounds=3), Question("Who?", [Passage("edited")], id="q"))[1] == 3


def test_other_settings_are_refused(tmp_path):
    run(tmp_path / "out.jsonl", Plan())
    with pytest.raises(InvalidInputError, match="line 1: written with seed 0, not 1"):
        run(tmp_path / "out.jsonl", Plan(), seed=1)


@pytest.mark.parametrize("content", [b'{"id": "q", "question": "Who?"}', b"notes\n{", b"\xff\n"])
def test_some_other_file_is_left_as_it_is(tmp_path, content):
    (tmp_path / "mine").write_bytes(content)
    with pytest.raises(InvalidInputError, match="not a round"):
        run(tmp_path / "mine", Plan())
    assert (tmp_path / "mine").read_bytes() == content


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(CasiError, match=r"absent.*cannot be written"):
        run(tmp_path / "absent" / "out.jsonl", Plan())


def test_rounds_of_format_1_keep_opening(tmp_path):
    """`casi portfolio -k 2 --rounds 2` of release 0.1.0 wrote the sample."""
    here = Path(__file__).parent
    path = shutil.copy(here / "rounds-format-1.jsonl", tmp_path)
    lines = [json.loads(line) for line in Path(path).read_bytes().splitlines()]
    journal, loop = Journal(path, lines[0]["settings"]), Counting()
    questions = [each for _, each in read_questions(here / "rounds-format-1.questions.jsonl")]
    rounds = [list(journal.rounds(loop, each, Plan(k=2, rounds=3))) for each in questions]
    assert loop.written == len(questions) == 2
    for old, line in zip(rounds[0][:2] + rounds[1][:2], lines, strict=True):
        assert asdict(old).items() <= line.items()

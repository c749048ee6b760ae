import gzip
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from rich.cells import cell_len

from casi.cli import main
from harness.expected import assert_matches
from harness.servers import CasiServer, RedisServer, free_port

CASES = Path(__file__).parents[2] / "cases"
SNAPSHOT = CASES / "casi-snapshot.json"
VALID, INVALID = (
    [json.loads(line) for name in names for line in (CASES / name).read_text().splitlines()]
    for names in (["valid.jsonl", "turns.jsonl"], ["invalid.jsonl"])
)
CASI = Path(sys.executable).with_name("casi")


def write(path, groups):
    path.write_text("".join(json.dumps(group) + "\n" for group in groups))
    return path


def assign(server, *arguments):
    arguments = ["assign", "--server", server.address, *map(str, arguments)]
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def lines(outcome):
    return [json.loads(line) for line in outcome.stdout.splitlines()]


def test_known_answers_on_redis_cost_nothing_after_a_restart(tmp_path):
    path = write(tmp_path / "valid.jsonl", [case["group"] for case in VALID])
    calls = []
    with RedisServer() as redis:
        for _ in range(2):
            with CasiServer("--redis-url", redis.url) as server:
                outcome = assign(server, path, "--json")
            assert outcome.exit_code == 0
            for result, case in zip(lines(outcome), VALID, strict=True):
                assert_matches(result, case["expected"])
            calls.append(sum(result["evaluator_calls"] for result in lines(outcome)))
    assert calls[0] > 0
    assert calls[1] == 0


def test_each_refusal_stands_in_its_place_and_the_rest_go_on(server, tmp_path):
    groups = [g for case in INVALID for g in (VALID[0]["group"], case["group"] | {"id": "bad"})]
    outcome = assign(server, write(tmp_path / "f", groups), "--json")
    assert outcome.exit_code == 1
    assert f"{len(INVALID)} of {len(groups)} groups were refused" in outcome.stderr
    results = lines(outcome)
    for index, case in enumerate(INVALID):
        assert_matches(results[2 * index], VALID[0]["expected"])
        refusal = results[2 * index + 1]
        place, cause = refusal.pop("error").split(": ", 1)
        assert refusal == {"id": "bad"}
        assert place == f"{tmp_path / 'f'}, line {2 * index + 2}, group 'bad'"
        assert all(word in cause for word in case["message_names"]), cause


def test_flags_override_a_files_options_and_leave_the_rest(server, tmp_path):
    group = VALID[0]["group"] | {"options": {"top_k": 2, "beta": 1, "return_subset_values": True}}
    flags = ["--beta", 0, "--no-return-subset-values", "--json"]
    (result,) = lines(assign(server, write(tmp_path / "f", [group]), *flags))
    assert result["options"].items() >= {"top_k": 2, "beta": 0}.items()
    assert result["rollouts"][0]["advantages"] == [0.5] * 5
    assert result["rollouts"][0]["subset_values"] is None


def test_a_table_is_read_by_the_columns_that_flags_name(server, tmp_path):
    path = tmp_path / "log.tsv"
    path.write_text(
        "step\tprompt\tsample\tquery\tdoc\tscore\tlabel\n"
        "3\tq1\ts7\ttents\td1\t2\t1\n"
        "3\tq2\ts7\ttents\td1\t2\t\n"
        "3\tq1\ts7\tsocks\t\t\t\n"
    )
    names = (
        "group=step group=prompt rollout=sample action=query key=doc rank-score=score value=label"
    )
    flags = [f"--column={name}" for name in names.split()]
    result, refusal = lines(assign(server, path, *flags, "--json"))
    assert result["id"] == "3/q1"
    expected = {"label": "s7", "actions": ["socks", "tents"], "advantages": [-0.2, 0.2]}
    assert result["rollouts"][0].items() >= expected.items()
    assert refusal["error"].startswith(f"{path}, row 3, group '3/q2': the value is missing")
    assert "s7" in assign(server, path, *flags).stdout
    (tmp_path / "part2").write_text(path.read_text())
    assert assign(server, path, tmp_path / "part2", *flags).stderr.count("is in both") == 1
    for flag, advice in (("doc", "FIELD=NAME"), ("doc=key", "none of the fields")):
        assert advice in assign(server, path, "--column", flag).stderr


def test_runs_are_a_topics_actions(server, tmp_path):
    files = {"a": "1 Q0 x 1 9 a\n2 Q0 x 1 9 a\n", "b": "1\ty\t1\n", "qrels": "1 0 x 0.5\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    outcome = assign(
        server, tmp_path / "a", tmp_path / "b", "--qrels", tmp_path / "qrels", "--json"
    )
    [rollout] = lines(outcome)[0]["rollouts"]
    assert (rollout["actions"], rollout["credits"]) == (["a", "b"], [0.5, 0])
    assert "Topics missing from b" in outcome.stderr


def test_the_table_has_each_actions_credit_and_advantage(server):
    outcome = assign(server, SNAPSHOT, "--backend", "pr_rerun", "--top-k", 2, "--beta", 0)
    rows = [line.split() for line in outcome.stdout.splitlines()]
    credit = VALID[0]["expected"]["rollouts"][0]["credits"][1]
    assert ["shoe", "care", f"{credit:.5g}", "+0.0000"] in rows


def test_long_and_wide_actions_fold_whole_and_the_numbers_stay_aligned(server, tmp_path):
    keys = ["trail shoes " * 20 + "x" * 150, "靴" * 70, "short"]
    actions = [{"key": key, "candidates": []} for key in keys]
    group = {"rollouts": [{"advantage": 0, "actions": actions}, {"advantage": 1, "actions": []}]}
    header, *rows = assign(server, write(tmp_path / "f", [group])).stdout.splitlines()[2:]
    assert max(map(cell_len, rows)) == cell_len(header) == 120
    assert [cell_len(row) for row in rows if row.endswith("+0.0000")] == [120] * 3
    assert "".join(filter(str.isalpha, "".join(rows))) == "".join(keys).replace(" ", "")
    assert [row.split() for row in rows[-2:]] == [["1", "0", "+1.0000"], []]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_users_text_stays_text(server, tmp_path, flags):
    text = "\x1b[2J\x9b\u202e[red]:smile:"
    rollouts = [{"advantage": 0, "actions": [{"key": text, "candidates": []}]}]
    groups = [{"id": text, "query": text, "rollouts": rollouts}, {"id": text, text: 1}]
    shown = assign(server, write(tmp_path / "f", groups), *flags).stdout
    assert shown.replace("\n", "").isprintable()
    assert shown.count("[red]:smile:") >= 3


def test_gzipped_standard_input_with_a_private_server_and_no_rich():
    outcome = subprocess.run(
        [sys.executable, "-X", "importtime", CASI, "assign", "-", "--json"],
        input=gzip.compress(json.dumps(VALID[0]["group"]).encode()),
        capture_output=True,
        check=True,
    )
    assert_matches(json.loads(outcome.stdout), VALID[0]["expected"])
    assert b" rich\n" not in outcome.stderr
    assert b" pyarrow\n" not in outcome.stderr


def test_the_progress_bar_goes_to_the_terminal_and_not_into_the_output(server):
    screen, terminal = pty.openpty()
    command = [CASI, "assign", SNAPSHOT, "--json", "--server", server.address]
    environment = os.environ | {"TERM": "xterm"}
    output = subprocess.check_output(command, stderr=terminal, env=environment)
    assert json.loads(output)["rollouts"][0]["value"] == 10
    assert b"100%" in os.read(screen, 2**16)


def test_no_bar_is_drawn_among_tables_on_the_same_terminal(server):
    screen, terminal = pty.openpty()
    command = [CASI, "assign", SNAPSHOT, "--server", server.address]
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(command, stdout=terminal, stderr=terminal, env=environment, check=True)
    shown = os.read(screen, 2**16)
    assert b"shoe care" in shown
    assert b"Assigning" not in shown


def test_letters_that_the_output_cannot_encode_are_spelt_out(server, tmp_path):
    path = write(tmp_path / "f", [VALID[0]["group"] | {"query": "靴"}])
    arguments = ["assign", str(path), "--server", server.address]
    assert r"\u9774" in CliRunner(charset="latin-1").invoke(main, arguments).stdout


def test_an_empty_file_is_refused_and_the_next_is_read(server, tmp_path):
    outcome = assign(server, write(tmp_path / "f", []), SNAPSHOT, "--json")
    refusal, result = lines(outcome)
    assert refusal == {"id": "", "error": f"{tmp_path / 'f'}: has no groups"}
    assert (result["rollouts"][0]["value"], outcome.exit_code) == (10, 1)


def test_a_bad_flag_is_a_usage_error(server):
    outcome = assign(server, SNAPSHOT, "--kappa", 0)
    assert outcome.exit_code == 2
    assert "kappa must be" in outcome.stderr


def test_a_server_that_cannot_be_reached_ends_the_command_once(tmp_path):
    path = write(tmp_path / "f", [VALID[0]["group"]] * 1000)
    address = f"127.0.0.1:{free_port()}"
    outcome = CliRunner().invoke(
        main, ["assign", str(path), "--server", address, "--timeout", "0.3"]
    )
    assert outcome.exit_code == 1
    (message,) = outcome.output.splitlines()
    assert address in message

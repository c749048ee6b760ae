"""Search agents in TRL's own tool loop. Only the model's `generate` is scripted."""

import asyncio
import contextlib
import functools
import itertools
import json
import re

import datasets
import numpy as np
import pandas
import pytest
import trl.chat_template_utils

import casi
from casi.tokens import json_field, list_items, tagged
from casi.trainers import Shaper, read_record
from casi.trainers.trl import value_reward
from tests.trainers import agent
from tests.trainers.trl import job
from tests.trainers.trl.job import logged

FORMATS = {
    "json": (agent.json_call, trl.chat_template_utils.qwen3_chat_template),
    "xml": (agent.xml_call, trl.chat_template_utils.qwen3_5_nothink_chat_template),
}
PLAIN = (np.array(agent.REWARDS) - 0.5) / (np.std(agent.REWARDS, ddof=1) + 1e-4)


@pytest.fixture
def client(server):
    with casi.Client(server.address) as client:
        yield client


@pytest.fixture
def build(client, tmp_path):
    def build(format="json", find=None, config=(), script=agent.script, **arguments):
        write, template = FORMATS[format]
        tokenizer = agent.tokenizer(template)
        policy = agent.Policy(tokenizer, script(write))
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
        row = {"prompt": [{"role": "user", "content": "What has Red?"}], "answers": agent.ANSWERS}
        defaults = {
            "processing_class": tokenizer,
            "train_dataset": datasets.Dataset.from_list([row]),
            "tools": [agent.search, agent.sql],
            "reward_funcs": exact_match,
            "labels": lambda row: casi.HoldsAnswer(row["answers"]),
            "rollout_func": None,
            "retriever": None,
        }
        trainer = job.build(
            tmp_path,
            Shaper(
                client, find, options=agent.OPTIONS, trust=1.0, record=tmp_path / "groups.jsonl"
            ),
            settings | {"max_completion_length": 2048} | dict(config),
            **defaults | arguments,
        )
        job.script_generation(trainer, policy)
        return trainer

    return build


def exact_match(completions, **_):
    return [float(each[-1].get("content", "").strip() == "gold") for each in completions]


def assert_credited_as_scripted(trainer):
    """Every token's advantage is checked, so nothing but the searches that ran has moved."""
    for row, (advantages, shifts) in enumerate(
        zip(job.one_step(trainer), agent.shifts(trainer.shaper.client), strict=True)
    ):
        wanted = PLAIN[row] + np.append(shifts, 0)[trainer.policy.owners(row)]
        np.testing.assert_allclose(advantages[advantages != 0], wanted, atol=1e-5)
    assert (logged(trainer, "casi/failed_calls"), logged(trainer, "casi/actions")) == (1, 8)
    assert logged(trainer, "casi/reward_mismatches") == 0


def recorded(folder):
    [each] = read_record(folder / "groups.jsonl")
    return each


def credits(folder):
    return [[action.credit for action in rollout] for rollout in recorded(folder).actions]


@pytest.mark.parametrize("format", FORMATS)
def test_only_the_searches_that_ran_are_credited(build, tmp_path, format):
    assert_credited_as_scripted(build(format, config={"log_completions": True}))
    table = pandas.read_parquet(tmp_path / "completions/completions_00001.parquet")
    shown = list(map(json.loads, table["casi_actions"]))
    assert (
        [[action["credit"] for action in each] for each in shown]
        == agent.CREDITS
        == credits(tmp_path)
    )
    assert [[action["turn"] for action in each] for each in shown] == agent.TURNS
    assert shown[0][2]["text"] == "search(query='red', page=2)"
    assert shown[0][2]["advantage"] == recorded(tmp_path).actions[0][2].advantage
    assert set(table["casi_group"]) == {recorded(tmp_path).group.id}


class Library:
    def reset(self, **_):
        self.wanted = {"r1", "r3", "r4", "b1", "s1"}
        return " Look in the library."

    @casi.search_tool
    async def search(self, query: str, page: int = 1) -> str:
        """Searches the library.

        Args:
            query: The words to look for.
            page: Which page of results.
        """
        await asyncio.sleep(0.01 * (query == "junk"))  # so that parallel calls end out of order
        found = agent.look_up(query, page)
        return " ".join(found.texts), found


def test_an_environments_async_method_is_credited_and_its_observation_is_in_the_query(
    build, tmp_path
):
    arguments = {"tools": [agent.sql], "labels": lambda row: row["env"].wanted}
    assert_credited_as_scripted(build(environment_factory=Library, **arguments))
    assert recorded(tmp_path).group.query == "What has Red?\nLook in the library."


def test_rollouts_that_were_set_different_questions_are_not_valued_under_one_query(build, tmp_path):
    questions = iter("ABAB")

    class Varied:
        def reset(self, **_):
            return next(questions)

    @casi.search_tool
    def search(query: str, page: int = 1):
        """Searches.

        Args:
            query: The words.
            page: The page.
        """
        return casi.Action(keys=[query], values=[len(query)])

    build(environment_factory=Varied, tools=[search], labels=None).train()
    groups = [each.group for each in read_record(tmp_path / "groups.jsonl")]
    assert [(each.query[-1], len(each.rollouts)) for each in groups] == [("A", 2), ("B", 2)]


def test_a_tool_may_be_renamed_after_it_is_marked(build):
    def look_up(query: str, page: int = 1):
        return agent.look_up(query, page)

    tool = casi.search_tool(look_up)
    tool.__name__, tool.__doc__ = "search", agent.search.__doc__
    assert_credited_as_scripted(build(tools=[tool, agent.sql]))


def test_calls_with_wrong_arguments_do_not_take_the_results_of_their_neighbours(build, tmp_path):
    def script(write):
        calls = "red", {"q": "red"}, {"query": "junk"}, {"query": "blue"}, {"query": "blue"}
        return [["".join(write("search", each) for each in calls), "gold"]]

    trainer = build(script=script)
    trainer.train()
    assert [(each.text, each.credit) for each in recorded(tmp_path).actions[0]] == [
        ("search(q='red')", 0),
        ("search(query='junk')", 0),
        *[("search(query='blue')", 0.5)] * 2,
    ]
    assert logged(trainer, "casi/actions_without_tokens") == 0


def test_a_loop_of_ones_own_returns_its_calls(build):
    def rollout(prompts, trainer):
        tokenizer, fields = trainer.processing_class, []
        for row in range(len(prompts)):
            ids, mask, calls = [], [], casi.ToolCalls()
            while True:
                turn = trainer.policy.next_turn(ids, row)
                ids, mask = ids + turn, mask + [1] * len(turn)
                blocks = tokenizer.decode(turn).split("<tool_call>")[1:]
                written = [json.loads(b.split("</")[0]) for b in blocks if '"name":' in b]
                if not written:
                    break
                shown = "Results."
                with calls.after(ids):
                    for call in written:
                        with contextlib.suppress(TimeoutError):
                            if call["name"] == "search":
                                shown += agent.search(**call["arguments"])
                output = tokenizer.encode(f"{shown}<|im_start|>assistant")
                ids, mask = ids + output, mask + [0] * len(output)
            fields.append(([1], ids, mask, calls))
        names = "prompt_ids", "completion_ids", "env_mask", "calls"
        return dict(zip(names, map(list, zip(*fields, strict=True)), strict=True), logprobs=None)

    assert_credited_as_scripted(
        build(tools=None, rollout_func=rollout, reward_funcs=lambda **_: agent.REWARDS)
    )


def test_a_rollout_that_called_no_tool_earns_no_value_reward(build, tmp_path):
    build(reward_funcs=value_reward).train()
    assert [each.reward for each in recorded(tmp_path).group.rollouts] == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("config", "first", "unseen"),
    [({"max_tool_calling_iterations": 1}, [1], 0), ({"max_completion_length": 150}, [0], 1)],
)
def test_a_call_that_never_ran_is_no_action_and_unseen_output_is_not_found(
    build, tmp_path, config, first, unseen
):
    def script(write):
        return agent.script(write)[:1]

    trainer = build(config=config, script=script)
    trainer.train()
    assert credits(tmp_path) == [first] * 4
    assert logged(trainer, "casi/truncated_calls") == 4 * unseen


def plain_search(query: str) -> str:
    """Searches.

    Args:
        query: The words.
    """
    return str(agent.look_up(query).texts)


plain_search.__name__ = "search"


def two_hops(write):
    def call(query):
        return write("search", {"query": query})

    return [[call("red"), call("junk"), "gold"], [call("junk"), call("red"), "mud"]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "values",
    [
        {},
        {
            "labels": lambda _: {"gold."},
            "split": lambda text: casi.Action(keys=re.findall(r"\w+\.", text)),
        },
    ],
    ids=["answers", "keys"],
)
def test_with_no_marked_tool_each_turn_is_credited_whole(build, tmp_path, format, values):
    trainer = build(format, script=two_hops, tools=[plain_search], **values)
    advantages = job.one_step(trainer)
    assert credits(tmp_path) == [[1, 0], [0, 1]] * 2
    for row, sign in zip(advantages, [1, -1] * 2, strict=True):
        by_turn = [each for each, _ in itertools.groupby(row)][:5]
        assert by_turn == pytest.approx(
            sign * (PLAIN[0] * np.array([1, 0, 1, 0, 1]) + [0.2, 0, -0.2, 0, 0]), abs=1e-5
        )
    assert logged(trainer, "casi/agreement") == pytest.approx(1)
    assert (logged(trainer, "casi/trust"), logged(trainer, "casi/wasted_share")) == (1, 0.5)


def test_output_that_the_chat_template_drops_earns_nothing(build, tmp_path):
    @casi.search_tool
    def search(query: str):
        """Searches.

        Args:
            query: The words.
        """
        found = agent.look_up(query)
        return [{"snippet": text} for text in found.texts], found

    trainer = build(script=two_hops, tools=[search])
    trainer.train()
    assert (credits(tmp_path), logged(trainer, "casi/truncated_calls")) == ([[0, 0]] * 4, 8)


def test_a_retriever_is_asked_only_about_calls_that_succeeded(build, tmp_path):
    retriever = casi.Retriever(lambda text: casi.Action(keys=[text], rank_scores=[1]))
    arguments = {"tools": [plain_search], "retriever": retriever, "labels": lambda _: {"red"}}
    build(find=json_field("query"), **arguments).train()
    assert [[(each.text, each.turn) for each in row] for row in recorded(tmp_path).actions] == [
        [("red", 0), ("red", 1)],
        [("junk", 0), ('跑 "👟"', 0), ("blue", 1)],
        [("red", 0)],
        [],
    ]
    with pytest.raises(
        casi.InvalidInputError, match=r"tools ran, but no action.*<parameter=query>"
    ):
        build("xml", find=json_field("query"), **arguments).train()
    for tools in [plain_search, agent.sql], [agent.search.__wrapped__]:
        with pytest.raises(
            casi.InvalidInputError, match="neither the tool nor its other arguments"
        ):
            build(find=json_field("query"), **arguments | {"tools": tools})


@pytest.mark.parametrize(
    ("find", "text"),
    [(tagged("q"), "<q>red</q><q>junk</q>"), (list_items, "- red\n- junk")],
    ids=["tags", "list"],
)
def test_a_rewriter_may_call_other_tools_before_it_writes_its_searches(build, tmp_path, find, text):
    def script(write):
        return [[write("sql", {"query": "red"}), text]]

    retriever = casi.Retriever(lambda text: casi.Action(keys=[text], rank_scores=[1]))
    arguments = {"tools": [agent.sql], "retriever": retriever, "labels": lambda _: {"red"}}
    build(find=find, script=script, **arguments).train()
    assert credits(tmp_path) == [[1, 0]] * 4


def test_numbers_and_empty_cells_in_a_row_reach_the_labels_and_the_context(build, tmp_path):
    answers = [[answer, None] for answer in agent.ANSWERS]
    row = {"prompt": [{"role": "user", "content": "?"}], "answers": answers, "year": 1999}
    build(
        train_dataset=datasets.Dataset.from_list([row | {"note": None}]),
        context=lambda row: {"year": row["year"], "note": row["note"]},
    ).train()
    assert credits(tmp_path) == agent.CREDITS
    assert recorded(tmp_path).group.context == {"year": "1999"}
    with pytest.raises(casi.InvalidInputError, match=r"context's 'answer' is \['Red has"):
        build(context=lambda row: {"answer": row["answers"]}).train()


def test_wiring_that_would_lose_the_credit_stops_the_job(build):
    with pytest.raises(casi.InvalidInputError, match="nothing says what the actions are"):
        build(tools=None)
    with pytest.raises(casi.InvalidInputError, match=r"pass `split`, or mark the tool"):
        build(tools=[plain_search], labels=lambda _: {"r1"}).train()
    with pytest.raises(casi.InvalidInputError, match="above the other decorators of search"):
        build(tools=[functools.wraps(agent.search)(lambda **named: agent.search(**named))])
    with pytest.raises(casi.InvalidInputError, match="leave out the finder"):
        build(find=json_field("query"))
    with pytest.raises(casi.InvalidInputError, match=r"search must return a casi\.Action.*not str"):
        build(tools=[casi.search_tool(plain_search)]).train()
    with pytest.raises(casi.InvalidInputError, match="must return an `env_mask`"):
        build(
            tools=None,
            rollout_func=lambda prompts, _: {
                "prompt_ids": [[1]] * 4,
                "completion_ids": [[2]] * 4,
                "logprobs": None,
            },
        ).train()

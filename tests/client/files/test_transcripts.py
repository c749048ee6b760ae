import json

import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import casi
from casi.cli import main
from casi.files import read_entries, read_groups
from casi.trainers import Shaper

QUESTION = "Where was the builder of the Orla bridge born?"
SEARCHES = [
    ("Orla bridge", "The Orla bridge was built by Ilse Varn."),
    ("Ilse Varn", "Ilse Varn was an engineer, born in Tromsø."),
    ("Ilse Varn birthplace", "Ilse Varn was an engineer, born in Tromsø."),
]
INSTRUCTIONS = (
    "Put a query between <search> and </search>, and its results come back between <information> "
    f"and </information>. Answer as in <answer> Oslo </answer>. Question: {QUESTION}\n"
)


def message(role, content):
    return {"role": role, "content": content}


def call(query):
    return {"name": "search", "arguments": json.dumps({"query": query})}


def chat(ask, show, searches=SEARCHES):
    turns = [each for query, found in searches for each in (ask(query), show(found))]
    prompt = [message("system", "Search."), message("user", QUESTION)]
    return {"messages": [*prompt, *turns, message("assistant", "Tromsø")]}


def with_tools(searches=SEARCHES):
    def ask(query):
        return message("assistant", None) | {"tool_calls": [{"id": "1", "function": call(query)}]}

    return chat(ask, lambda found: message("tool", found), searches)


def tagged(form="<think>Tromsø?</think><search>{}</search>\n\n<information>{}</information>\n"):
    return "".join(form.format(*each) for each in SEARCHES) + "<answer>Tromsø</answer>"


FORMS = {
    "tool calls": with_tools(),
    "messages as a string": {"messages": json.dumps(with_tools()["messages"])},
    "function calls": chat(
        lambda query: {"role": "assistant", "function_call": call(query)},
        lambda found: message("function", [{"type": "text", "text": found}]),
    ),
    "output as escaped JSON": chat(
        lambda query: message("assistant", f"<tool_call>{json.dumps(call(query))}</tool_call>"),
        lambda found: message("tool", json.dumps({"result": found})),
    ),
    "output in user messages": chat(
        lambda query: message("assistant", f"Tromsø, perhaps. <search>{query}</search>"),
        lambda found: message("user", f"<information>{found}</information>"),
    ),
    "content blocks": chat(
        lambda q: message("assistant", [{"type": "tool_use", "name": "s", "input": {"query": q}}]),
        lambda found: message("user", [{"type": "tool_result", "content": found}]),
    ),
    "a worked example": {
        "messages": [
            message("user", "Where is the Arctic Cathedral?"),
            message("assistant", "<search>Arctic Cathedral</search>"),
            message("user", "It stands in Tromsø."),
            *with_tools()["messages"][1:],
        ]
    },
    "one message": {"messages": [message("user", INSTRUCTIONS), message("assistant", tagged())]},
    "text": {"text": tagged()},
    "text with its prompt": {"text": INSTRUCTIONS + tagged()},
    "made-up output": {"text": "<information>She was born in Tromsø.</information>" + tagged()},
    "output that was cut": {
        "text": tagged("<think>Tromsø?</think><search>{}</search><information>{}")
    },
    "a decoded chat": {
        "text": tagged(
            '<tool_call>{{"name": "search", "arguments": {{"query": "{}"}}}}</tool_call>\nuser\n'
            "<tool_response>\n{}\n</tool_response>\nassistant\n"
        )
    },
}


def line(form=FORMS["text"], **fields):
    return {"question": QUESTION, "answers": ["Tromsø"]} | form | fields


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    path = tmp_path_factory.mktemp("logs") / "log.jsonl"

    def write(*lines):
        path.write_text(
            "\n".join(each if type(each) is str else json.dumps(each) for each in lines)
        )
        return path

    return write


@pytest.fixture
def assign(server):
    def assign(*arguments):
        command = ["assign", "--json", "--server", server.address, *map(str, arguments)]
        outcome = CliRunner().invoke(main, command, catch_exceptions=False)
        return [json.loads(each) for each in outcome.stdout.splitlines()]

    return assign


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_credit(write, assign, form):
    [result] = assign(write(line(FORMS[form])))
    [rollout] = result["rollouts"]
    assert rollout["credits"] == [0, 1, 0]
    for label, (query, _) in zip(rollout["actions"], SEARCHES, strict=True):
        assert label == query or label.endswith(f"(query={query!r})")


class Characters:
    def decode(self, ids, **_):
        return "".join(map(chr, ids))


def test_a_log_is_credited_as_a_shaper_credits_its_tokens(write, assign, server):
    long = [(f"query {n}", f"Passage {n}.") for n in range(14)] + SEARCHES
    episodes, rewards = [SEARCHES, SEARCHES[1:], SEARCHES[:1], long], [1, 1, 0, 1]
    lines = [line(with_tools(e), reward=r) for e, r in zip(episodes, rewards, strict=True)]
    [result] = assign(write(*lines))
    ids, mask = [], []
    for episode in episodes:
        runs = [
            run
            for query, found in episode
            for run in ((f"<search>{query}</search>", 1), (found, 0))
        ]
        ids.append([ord(c) for text, _ in [*runs, ("Tromsø", 1)] for c in text])
        mask.append([own for text, own in [*runs, ("Tromsø", 1)] for _ in text])
    with casi.Client(server.address) as client:
        shaped = Shaper(client, trust=1.0).shape_tokens(
            ids,
            mask,
            [0.5, 0.5, -1.5, 0.5],
            groups=[0] * 4,
            tokenizer=Characters(),
            labels=[casi.HoldsAnswer("Tromsø")] * 4,
        )
    assert result["rollouts"][3]["credits"] == [0] * 15 + [1, 0]
    for logged, trained in zip(result["rollouts"], shaped.rollouts, strict=True):
        assert logged["credits"] == trained.credits.tolist()
        assert logged["advantages"] == pytest.approx(trained.advantages)


@pytest.fixture
def credits(write, assign):
    return lambda line: assign(write(line))[0]["rollouts"][0]["credits"]


@pytest.mark.parametrize("before", ["", "<search>a</search><information>It was cut"])
def test_search_r1s_reply_to_an_invalid_turn_is_a_turn_as_in_training(credits, before):
    rebuke = (
        "\nMy previous action is invalid. If I want to search, I should put the query between "
        "<search> and </search>. Let me try again.\n"
    )
    text = f"{before} Hm.{rebuke}{tagged()}"
    assert credits(line({"text": text})) == [0] * bool(before) + [0, 0, 1, 0]


def test_a_reminder_of_the_question_does_not_make_the_episode_an_example(credits):
    _, _, *turns = with_tools()["messages"]
    prompt, reminder = message("user", QUESTION.lower()[:-1]), message("user", f"Now: {QUESTION}")
    assert credits(line({"messages": [prompt, *turns, reminder]})) == [0, 1, 0, 0]


@pytest.mark.parametrize(
    "answers",
    [
        '{"target": ["Romsa", "Troms\\u00f8"]}',
        "{'target': array(['Romsa', 'Tromsø'], dtype=object)}",
        "{'target': 'Tromsø'}",
    ],
)
def test_aliases_that_an_export_printed_are_read(credits, answers):
    assert credits(line(answers=answers)) == [0, 1, 0]


def test_a_trainers_record_replays_as_it_was_credited(tmp_path, assign, server):
    found = [[f"Passage {n}." for n in range(14)] + ["In Tromsø."], ["In Tromsø.", "In Tromsø."]]
    rows = ["".join(f"\1{each}" for each in outputs) + "\1" for outputs in found]
    with casi.Client(server.address) as client:
        shaped = Shaper(client, trust=1.0, record=tmp_path / "record.jsonl").shape_tokens(
            [list(map(ord, row)) for row in rows],
            [[int(c == "\1") for c in row] for row in rows],
            [1.0, -1.0],
            groups=[0, 0],
            tokenizer=Characters(),
            labels=[casi.HoldsAnswer("Tromsø")] * 2,
        )
    [result] = assign(tmp_path / "record.jsonl")
    assert [each["credits"] for each in result["rollouts"]] == [[0] * 14 + [1], [1, 0]]
    for replayed, trained in zip(result["rollouts"], shaped.rollouts, strict=True):
        assert replayed["advantages"] == pytest.approx(trained.advantages)


def test_parallel_calls_are_one_turn(write):
    calls = "<search>a</search>\n<search>b</search>"
    text = f"{calls}<information>One.</information>\n<information>In Tromsø.</information>"
    [group] = read_groups(write(line({"text": text})))
    [action] = group.rollouts[0].actions
    assert (action.key, list(action.texts), list(action.values)) == (
        "a\nb",
        ["One.", "In Tromsø."],
        [0, 1],
    )


def test_an_echo_of_the_query_earns_nothing(write, assign):
    [result] = assign(write(line(with_tools([("Varn Tromsø", "No results for Varn Tromsø.")]))))
    assert result["rollouts"][0]["credits"] == [0]


def test_lines_with_one_question_are_a_group_wherever_they_stand(write):
    path = write(
        line(reward=True), line(question="Other?"), line(question=f"{QUESTION} ", reward="0")
    )
    first, other = read_entries(path)
    assert (first.rollout_labels, other.id) == (("line 1", "line 3"), "Other?")
    assert [each.advantage for each in first.content.rollouts] == pytest.approx(
        [0.5**0.5, -(0.5**0.5)]
    )
    assert [len(g.rollouts) for g in read_groups(write(*(line(group=n) for n in (0, 1, 0.0))))] == [
        2,
        1,
    ]


def test_the_question_can_be_taken_from_the_messages(write):
    path = write(line(FORMS["output in user messages"], question=None))
    assert [each.query for each in read_groups(path, question="messages")] == [QUESTION]


def test_columns_name_the_fields_of_a_trainers_dump(write, assign):
    def dumped(step, score):
        gts = {"target": "['Romsa' \"Tromsø\"]"}
        prompt = [message("user", QUESTION)]
        return {
            "input": prompt,
            "output": tagged(),
            "data": {"gts": gts},
            "score": score,
            "step": step,
        }

    path = write(dumped(1, 1), dumped(2, 1), dumped(1, 0))
    assert "--column text=NAME" in assign(path)[0]["error"]
    names = "text=output question=input answers=data.gts reward=score group=step"
    first, second = assign(path, *(f"--column={each}" for each in names.split()))
    assert [each["credits"] for each in first["rollouts"]] == [[0, 1, 0]] * 2
    assert (first["id"], second["id"]) == ("1", "2")
    assert first["rollouts"][1]["base_advantage"] < 0
    misspelt = assign(
        path, *(f"--column={each}" for each in names.replace("score", "scor").split())
    )
    assert "no value for 'scor'" in misspelt[0]["error"]
    assert "a log has no key" in assign(path, "--column=text=output", "--column=key=a")[0]["error"]


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (json.dumps(line())[:-9], "not valid JSON"),
        ("7", "as a JSON object"),
        (line(answers=None), "--column answers=NAME"),
        (line(answers={"text": "Oslo"}), "an answer is"),
        (line(question=None), "--column question=NAME"),
        (line(reward=float("nan")), "finite number"),
        (line(reward=[1]), "finite number"),
        (line(text=["a"]), "must be a string"),
        (line({"messages": [{"from": "gpt"}]}), "role"),
        ({"question": QUESTION, "answers": "a"}, "'messages' or 'text'"),
        (line({"text": "<search>a</search><information>b</information>" * 901}), "901 turns"),
    ],
)
def test_a_bad_line_is_named_and_its_group_goes_on(write, bad, cause, place):
    lines = [line(), line()]
    lines.insert(place, bad)
    error, group = read_groups(write(*lines))
    assert f"log.jsonl, line {place + 1}: " in str(error)
    assert cause in str(error)
    assert len(group.rollouts) == 2


def test_half_an_emoji_costs_nothing(write, assign):
    cut = line(with_tools([("Varn \ud83d", "Born in Tromsø \ud83d")]), question="Where \ud83d")
    assert assign(write(cut))[0]["rollouts"][0]["credits"] == [1]


TAGS = ["<search>", "</search>", "<information>", "</information>", "<think>", "Tromsø", " a "]


@settings(max_examples=60)
@given(st.lists(st.sampled_from(TAGS), max_size=25).map("".join))
def test_any_jumble_of_tags_pays_an_answer_once_at_most(write, text):
    [group] = read_groups(write(line({"text": text})))
    actions = group.rollouts[0].actions
    assert len(actions) <= min(text.count("</search>"), text.count("<information>"))
    paid = {key: v for each in actions for key, v in zip(each.keys, each.values, strict=True)}
    assert sum(paid.values()) <= ("Tromsø" in text.partition("<information>")[2])

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import casi
from casi.tokens import tagged
from casi.trainers import Shaper, read_record
from harness.small_tokenizers import END, bytewise, transcript

TOKENIZER = bytewise(END)
PAD, PROMPT = TOKENIZER.token_to_id(END), "What is shipped?"
SAFFRON = casi.HoldsAnswer("saffron")
OPTIONS = casi.Options(backend="pr_rerun", method="loo", beta=1, kappa=3)
EARLY = ["<search>cargo</search>", "It ships saffron.", "<search>port</search>", "It rains.", "So."]
LATE = [
    "<search>port</search>",
    "It rains.",
    "Hm. <search>cargo</search>",
    "It ships saffron.",
    "So.",
]
# Each turn's credits are 1 and 0, so they lie one deviation from their mean.
BY_TURN = [[1.5, -0.5, 0.5], [-1.5, 0.5, -0.5]]


@pytest.fixture
def shaper(client):
    return Shaper(client, options=OPTIONS, trust=1.0)


def rows(*episodes, prompt=""):
    encoded = [transcript(TOKENIZER, "", prompt, *parts) for parts in episodes]
    return [ids for ids, _ in encoded], [mask for _, mask in encoded]


def shape(shaper, ids, mask, advantages=(0.5, -0.5), **given):
    defaults = {"groups": ["q"] * len(ids), "tokenizer": TOKENIZER, "labels": [SAFFRON] * len(ids)}
    if "scores" in given:
        del defaults["tokenizer"], defaults["labels"]
    return shaper.shape_tokens(ids, mask, advantages, **defaults | given)


def by_turn(shaped, mask):
    """Each turn's advantage. All of its tokens must have it, and masked tokens must have 0."""
    found = []
    for advantages, kept in zip(shaped.advantages, mask, strict=True):
        advantages, kept = np.array(advantages), np.array(kept, bool)
        assert not advantages[~kept].any()
        runs = np.split(advantages, np.flatnonzero(np.diff(kept)) + 1)[int(not kept[0]) :: 2]
        found.append([float(*set(run.round(5))) for run in runs])
    return found


def credits(shaped):
    return [[action.credit for action in actions] for actions in shaped.actions]


@pytest.mark.parametrize("prompt", ["", "Is saffron shipped?"])
@pytest.mark.parametrize("sides", [None, "left", "right", "both"])
@pytest.mark.parametrize("pad", [PAD, 0, -100])
def test_a_turn_earns_what_follows_it_however_the_rows_are_laid_out(shaper, prompt, sides, pad):
    ids, mask = rows(EARLY, LATE, prompt=prompt)
    if sides:
        room = [200 - len(row) for row in ids]
        left = [{"left": each, "right": 0, "both": 1}[sides] for each in room]
        widths = [(before, each - before) for before, each in zip(left, room, strict=True)]
        ids = np.array(
            [np.pad(r, w, constant_values=pad) for r, w in zip(ids, widths, strict=True)]
        )
        mask = np.array(list(map(np.pad, mask, widths)), float)
    shaped = shape(shaper, ids, mask)
    assert by_turn(shaped, mask) == BY_TURN
    assert type(shaped.advantages) is type(mask)
    assert type(shaped.advantages[0]) is type(mask[0])
    assert [action.text for action in shaped.actions[1]] == ["port", "cargo"]
    assert (shaped.metrics["casi/shaped_rollouts"], shaped.metrics["casi/wasted_share"]) == (2, 0.5)


def test_groups_may_be_shuffled_and_are_recorded_under_their_names(client, tmp_path):
    shaper = Shaper(client, options=OPTIONS, trust=1.0, record=tmp_path / "groups.jsonl")
    ids, mask = rows(EARLY, LATE, LATE, LATE, prompt=PROMPT)
    shaped = shape(shaper, ids, mask, np.array([0.5, 2, -0.5, 3]), groups=np.array([7, 8, 7, 8]))
    assert by_turn(shaped, mask) == [BY_TURN[0], [2] * 3, BY_TURN[1], [3] * 3]
    assert credits(shaped) == [[1, 0], [0, 1], [0, 1], [0, 1]]
    recorded = [each.group for each in read_record(tmp_path / "groups.jsonl")]
    assert [(group.id, group.query) for group in recorded] == [("7", PROMPT), ("8", PROMPT)]


def test_advantages_that_were_not_standardised_set_the_unit(shaper):
    ids, mask = rows(EARLY, LATE)
    shaped = shape(shaper, ids, mask, [5, -5], standardised=False)
    assert by_turn(shaped, mask)[0] == pytest.approx([5 + 50**0.5, 5 - 50**0.5, 5], abs=1e-4)


def as_steps(parts, history):
    """An episode as a row for each turn, whose prompt `history` makes from the earlier parts."""
    steps = [rows([parts[n]], prompt=history(parts[:n])) for n in range(0, len(parts), 2)]
    return [(ids, mask) for [ids], [mask] in steps]


HISTORIES = {
    "whole": lambda parts: PROMPT + "".join(parts),
    "no reasoning": lambda parts: PROMPT + "".join(part.split("</think>")[-1] for part in parts),
    "last output": lambda parts: "Is saffron shipped?\n" + "".join(parts[-1:]),
}


@pytest.mark.parametrize("history", HISTORIES)
def test_an_episodes_output_may_be_in_its_next_rows_prompt(shaper, history):
    early = [part if n % 2 else f"<think>Saffron?</think>{part}" for n, part in enumerate(EARLY)]
    late = [part if n % 2 else f"<think>Saffron?</think>{part}" for n, part in enumerate(LATE)]
    steps = as_steps(early, HISTORIES[history]) + as_steps(late, HISTORIES[history])
    order = [3, 0, 1, 4, 5, 2] if history == "last output" else [5, 1, 3, 2, 0, 4]
    ids, mask = zip(*(steps[n] for n in order), strict=True)
    advantages, rollouts = [0.5 - n // 3 for n in order], [n // 3 for n in order]
    shaped = shape(shaper, ids, mask, advantages, rollouts=rollouts)
    assert by_turn(shaped, mask) == [[BY_TURN[n // 3][n % 3]] for n in order]
    assert shaped.metrics["casi/rollouts"] == 2


def test_output_at_the_end_of_a_row_counts_and_markup_or_padding_there_does_not(shaper):
    ids, mask = rows([*EARLY[:2]], ["<search>a</search>", f"{END}\n{END}{END}"])
    assert credits(shape(shaper, ids, mask)) == [[1], []]


def test_a_users_own_scores_are_centred_and_bounded_in_the_same_way(shaper):
    ids, mask = rows(EARLY, LATE)
    for scores in [[7, 2], [3, 6]], np.float32([[7, 2, np.nan, np.nan], [3, 6, np.nan, np.nan]]):
        shaped = shape(shaper, ids, mask, scores=scores)
        assert (credits(shaped), by_turn(shaped, mask)) == ([[7, 2], [3, 6]], BY_TURN)
    shaped = shape(shaper, ids, mask, scores=[[None, 1, -1], [9, 0, 0]])
    assert np.sign(np.subtract(by_turn(shaped, mask), [[0.5], [-0.5]])).tolist() == [
        [0, 1, -1],
        [0, -1, 1],
    ]


def test_split_gives_passages_that_labels_can_name(shaper):
    def split(output):
        return casi.Action(keys=output.split())

    ids, mask = rows(["a", "d1 d2", "b", "<result>d2</result><result>d3 d4</result>", "So."])
    shaped = shape(shaper, ids, mask, [0], labels=[{"d2": 2, "d4": 3}], split=split)
    assert credits(shaped) == [[2, 3]]


def test_with_a_finder_only_its_spans_move_and_each_has_its_own_output(client):
    shaper = Shaper(client, tagged("[", "]"), options=OPTIONS, trust=1.0)
    shown = "<result>It rains.</result><result>It ships saffron.</result>"
    ids, mask = rows(["Hm [a] [b]", shown, "So."])
    shaped = shape(shaper, ids, mask, [0])
    assert credits(shaped) == [[0, 1]]
    assert shaped.advantages[0][:10] == [0, 0, 0, 0, -1, 0, 0, 0, 1, 0]


def test_any_tokenizer_that_decodes_will_do(shaper):
    ids, mask = rows(EARLY, LATE)
    tokenizer = SimpleNamespace(decode=TOKENIZER.decode)
    assert by_turn(shape(shaper, ids, mask, tokenizer=tokenizer), mask) == BY_TURN


@pytest.mark.parametrize(
    ("shown", "answer", "credit"),
    [
        (
            "<|im_start|>user\n<tool_response>\nNo.\n</tool_response><|im_start|>assistant",
            "user",
            0,
        ),
        ("<information>No.</information>", "information", 0),
        (r'{"text": "Go to\nM\u00e1laga \ud83d"}', "Málaga", 1),
        (r'<|start_header_id|>ipython<|end_header_id|>"Go to\nMalaga"<|eot_id|>', "Malaga", 1),
        ("Nothing was found for 'is it saffron'.", "saffron", 0),
    ],
)
def test_the_answer_must_be_in_what_the_tool_found(shaper, shown, answer, credit):
    call = '<tool_call>{"name": "search", "arguments": {"query": "is it saffron"}}</tool_call>'
    ids, mask = rows([f"<think>{answer}?</think>{call}", shown, "So."])
    [[action]] = shape(shaper, ids, mask, [0], labels=[casi.HoldsAnswer(answer)]).actions
    assert (action.text, action.credit) == ("search(query='is it saffron')", credit)


def test_a_missing_answer_moves_nothing(shaper):
    ids, mask = rows(EARLY, LATE)
    for labels in [None, None], [casi.HoldsAnswer(None)] * 2:
        assert by_turn(shape(shaper, ids, mask, labels=labels), mask) == [[0.5] * 3, [-0.5] * 3]


def test_with_no_tool_output_the_advantages_are_plain_until_that_stops_the_job(client, caplog):
    shaper, (ids, mask) = Shaper(client, patience=2), rows(["Saffron."], ["Salt."], prompt=PROMPT)
    assert by_turn(shape(shaper, ids, mask), mask) == [[0.5], [-0.5]]
    assert "no rollout had an action" in caplog.text
    with pytest.raises(casi.InvalidInputError, match=r"plain GRPO.*'Saffron\.'"):
        shape(shaper, ids, mask)


def test_an_empty_step_and_a_row_that_is_all_masked_are_valid(shaper):
    assert shape(shaper, [], [], []).advantages == []
    ids, mask = rows(EARLY, LATE)
    shaped = shape(shaper, [*ids, [5, 6], []], [*mask, [0, 0], []], [0.5, -0.5, 1, 1])
    assert shaped.advantages[2:] == [[0, 0], []]


IDS, MASK = rows(EARLY, LATE)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"mask": [MASK[0], MASK[1][1:]]},
            r"row 1: the mask has shape \(\d+,\), for \d+ token ids",
        ),
        ({"mask": [MASK[0], [2] * len(IDS[1])]}, "row 1: a mask holds only 0 and 1"),
        ({"mask": MASK[:1]}, "mask has 1 entries, for 2 rows"),
        ({"advantages": [0, np.nan]}, "row 1: the advantage must be one finite number"),
        ({"advantages": np.zeros((2, 9))}, "row 0: the advantage must be one finite number"),
        ({"groups": ["a", None]}, "row 1 has no group"),
        ({"groups": "ab"}, "groups needs an entry for each row"),
        ({"labels": SAFFRON}, "labels needs an entry for each row"),
        ({"labels": [SAFFRON, ["saffron"]]}, r"row 1: .*casi\.HoldsAnswer\(answers\)"),
        ({"labels": None}, "give `labels`"),
        ({"tokenizer": None}, "pass either `tokenizer`"),
        ({"split": str.split}, r"row 0: split must return a casi\.Action"),
        ({"scores": [[1], [1, 2, 3, 4]]}, "row 1: 4 scores, for 3 turns"),
        ({"scores": [[np.nan, 1], [1]]}, "row 0: the score of turn 0 must be one finite number"),
        ({"scores": [1, 2]}, "row 0: scores has a list of numbers for each row"),
    ],
)
def test_bad_input_is_refused_by_its_row(shaper, given, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        shape(shaper, **{"ids": IDS, "mask": MASK} | given)


def long_episode(finds_at):
    pages = ["It ships saffron." if n == finds_at else f"Page {n}." for n in range(300)]
    return [part for n, page in enumerate(pages) for part in (f"<search>{n}</search>", page)]


def test_an_episode_of_300_turns_is_credited_whole(shaper):
    ids, mask = rows(long_episode(299), long_episode(70))
    expected = np.eye(300)[[299, 70]].tolist()
    shaped = shape(shaper, ids, mask)
    assert credits(shaped) == expected == credits(shape(shaper, ids, mask, scores=expected))
    assert by_turn(shaped, mask)[0][298:] == [0.5, 3.5]


def test_an_evaluator_is_asked_once_for_each_distinct_pool_of_a_long_episode():
    asked = []

    def reader(pools):
        asked.extend((pool.query, pool.context["answer"]) for pool in pools)
        return [float(any(pool.context["answer"] in text for text in pool.texts)) for pool in pools]

    ids, mask = rows(long_episode(299), long_episode(70), prompt=PROMPT)
    with casi.Client.local(evaluator=reader) as client:
        shaper = Shaper(client)
        shaped = shape(shaper, ids, mask, labels=None, context=[{"answer": "saffron"}] * 2)
        with pytest.raises(casi.InvalidInputError, match="`scores` need the built-in evaluator"):
            shape(shaper, ids, mask, scores=[[1], [0]])
    assert credits(shaped) == np.eye(300)[[299, 70]].tolist()
    assert asked == [(PROMPT, "saffron")] * (300 + 230)


@pytest.mark.parametrize("padding", [[], [0], [PAD], [PAD] * 3, [7] * 9])
def test_output_that_ends_a_row_in_a_repeated_token_is_told_from_padding(shaper, padding):
    [ids], [mask] = rows(["<search>when</search>", "In 1999"])
    row = [ids + padding], [mask + [0] * len(padding)]
    assert credits(shape(shaper, *row, [0], labels=[casi.HoldsAnswer(1999)])) == [[1]]


@pytest.mark.parametrize("pad", [PAD, 7])
def test_an_episodes_rows_may_be_padded_by_any_amount_on_the_left(shaper, pad):
    steps = as_steps(LATE, HISTORIES["whole"])
    ids = [[pad] * count + ids for (ids, _), count in zip(steps, [9, 2, 0], strict=True)]
    mask = [[0] * count + mask for (_, mask), count in zip(steps, [9, 2, 0], strict=True)]
    assert credits(shape(shaper, ids[::-1], mask[::-1], [0] * 3, rollouts=[0] * 3))[0] == [0, 1]


def test_a_scorer_is_asked_once_for_each_passage_of_a_long_episode():
    asked = []

    def score(candidates):
        asked.extend(each.text for each in candidates)
        return [{"rank_score": 0, "value": float("saffron" in each.text)} for each in candidates]

    def split(output):
        return casi.Action(keys=output.split(), texts=output.split())

    ids, mask = rows(long_episode(299), long_episode(70), prompt=PROMPT)
    with casi.Client.local(scorer=score) as client:
        shaped = shape(Shaper(client), ids, mask, labels=None, split=split)
    assert credits(shaped) == np.eye(300)[[299, 70]].tolist()
    assert len(asked) == len(set(asked)) == 300 + 4


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ("Action: search\nInput: QUERY\nObservation:", "Input: QUERY"),
        ('```python\nsearch("QUERY")\n```', 'search("QUERY")'),
        ('Known: {"country": "Iran"}\n<search>QUERY > 5</search>', "QUERY > 5"),
        ("Well. <think>Then <search>QUERY</search>", "QUERY"),
        ("<b>decoy</b> Action: search[QUERY]", "decoy"),
    ],
)
def test_an_echo_earns_nothing_however_the_turn_wrote_its_query(shaper, written, text):
    query = "is saffron the cargo"
    parts = [written.replace("QUERY", query), f"Nothing about {query}", "So."]
    [[action]] = shape(shaper, *rows(parts), [0.0]).actions
    assert (action.text, action.credit) == (text.replace("QUERY", query), 0)


def test_the_columns_of_a_shuffled_data_frame_go_by_position(shaper):
    frame = pd.DataFrame(dict(zip(["ids", "kept"], rows(EARLY, LATE), strict=True))).iloc[::-1]
    assert credits(shape(shaper, frame.ids, frame.kept)) == [[0, 1], [1, 0]]


@pytest.mark.parametrize("groups", [np.eye(2, 2000, 900, int), ["\ud83d", "other"]])
def test_any_two_prompts_can_name_two_groups(client, groups, tmp_path):
    shaper = Shaper(client, record=tmp_path / "groups.jsonl")
    assert shape(shaper, *rows(EARLY, LATE), groups=groups).metrics["casi/groups"] == 2
    assert len(list(read_record(tmp_path / "groups.jsonl"))) == 2


@pytest.mark.parametrize(
    ("around", "output"),
    [
        ("<information>%s</information>Go on.", "It was <s>wool</s>, and is saffron."),
        ("<|im_start|>tool\n%s<|im_end|>", json.dumps(["a <|mark|> or <think>", "saffron"])),
        ('response:search{value:<|"|>%s<|"|>}<tool_response|>', "saffron"),
    ],
)
def test_split_is_given_an_output_whole_whatever_markup_it_quotes(shaper, around, output):
    given = []
    episode = rows(["<search>cargo</search>", around % output, "So."])
    shape(shaper, *episode, [0.0], split=lambda text: given.append(text) or casi.Action())
    assert given[0] == output


def test_a_split_that_fails_names_the_row_and_the_output(shaper):
    with pytest.raises(casi.InvalidInputError, match="row 0: split failed on 'It ships saffron"):
        shape(shaper, *rows(EARLY, LATE), split=json.loads)


def test_a_few_pads_after_a_line_break_are_no_output(shaper):
    tokenizer = bytewise()
    tokenizer.add_special_tokens(["[PAD]"])
    ids, mask = transcript(tokenizer, *EARLY, "\n[PAD][PAD]")
    assert credits(shape(shaper, [ids], [mask], [0.0], tokenizer=tokenizer)) == [[1, 0]]


@pytest.mark.parametrize(
    "chat",
    [
        "<|im_start|>user\n%s<|im_end|>\n<|im_start|>assistant\nStep by step.\n<think>",
        "<|start_header_id|>user<|end_header_id|>\n\n%s<|eot_id|>",
        "<s>[SYSTEM_PROMPT]Be good.[/SYSTEM_PROMPT][INST]%s[/INST]",
    ],
)
def test_the_default_query_is_the_users_whole_message(client, tmp_path, chat):
    question = "What is shipped? Reason inside <think> </think> first."
    shaper = Shaper(client, record=tmp_path / "groups.jsonl")
    shape(shaper, *rows(EARLY, LATE, prompt=chat % question))
    assert [each.group.query for each in read_record(tmp_path / "groups.jsonl")] == [question]


def test_shuffled_rows_are_put_in_order_though_history_drops_the_reasoning(shaper):
    history, episode = "The user asks: what is shipped?\n", []
    for written, shown in itertools.zip_longest(LATE[::2], LATE[1::2]):
        episode.append(transcript(TOKENIZER, "", f"{history}<think>\n", f"Hm.</think>{written}"))
        history += f"{written}\n{shown}\n"
    ids, mask = zip(*episode[::-1], strict=True)
    assert credits(shape(shaper, ids, mask, [0.0] * 3, rollouts=[0] * 3))[0] == [0, 1]


def test_scores_that_stay_at_zero_do_not_stop_a_job(client):
    shaped = shape(Shaper(client, patience=1), *rows(EARLY, LATE), scores=[[0], [0]])
    assert credits(shaped) == [[0], [0]]

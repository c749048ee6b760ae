"""A search agent whose turns are scripted, with what each of its searches should be credited.

The TRL and verl tests play the same script through each trainer's own tool loop.
"""

import json
import re
from types import SimpleNamespace

import numpy as np
import transformers

import casi
from harness.small_tokenizers import bytewise

END = "<|im_end|>"
PAGES = {
    ("red", 1): {"r1": "Red has gold.", "r2": "Red has mud."},
    ("red", 2): {"r3": "More gold.", "r4": "Yet more gold."},
    ("blue", 1): {"b1": "Blue has gold too."},
    ('跑 "👟"', 1): {"s1": "Gold shoes."},
    ("junk", 1): {"j1": "Only mud."},
}
LABELS = casi.HoldsAnswer(["gold"])
ANSWERS = ["Red has gold", "More gold", "Yet more", "gold too", "Gold shoes"]  # one a passage


def look_up(query, page=1):
    if query == "slow":
        raise TimeoutError("the index took too long")
    passages = PAGES.get((query, page), {})
    return casi.Action(keys=list(passages), texts=list(passages.values()))


INDEX = SimpleNamespace(search=lambda query: (look_up(query).keys, look_up(query).texts))


@casi.search_tool
def search(query: str, page: int = 1) -> casi.Action:
    """Searches the library.

    Args:
        query: The words to look for.
        page: Which page of results.
    """
    return look_up(query, page)


def sql(query: str) -> str:
    """Queries the database.

    Args:
        query: The statement.
    """
    search("red")  # the policy is not shown what this finds, so it earns nothing
    return "gold"


def json_call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml_call(name, arguments):
    inside = "".join(
        f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items()
    )
    return f"<tool_call>\n<function={name}>\n{inside}</function>\n</tool_call>"


def script(write):
    """Each rollout's turns. The text of each search that runs lies between « and »."""

    def call(name, query, **more):
        return write(name, {"query": query, **more})

    def run(query, **more):
        """The arguments' values, as each format spells them, run from the query to the last."""
        text, marked = call("search", query, **more), call("search", "QUERY", **more)
        start, last = marked.index("QUERY"), str(more.get("page", "QUERY"))
        end = len(text) - len(marked.rpartition(last)[2])
        return f"{text[:start]}«{text[start:end]}»{text[end:]}"

    draft = '<think>I could send {"query": "red"}.</think>'
    return [
        [draft + run("red"), run("red"), run("red", page=2), "gold"],
        [run("junk") + run('跑 "👟"') + call("sql", "junk"), run("blue"), "gold"],
        [call("serch", "red"), run("slow") + call("serch", "slow"), run("red"), "mud"],
        [draft + call("search", "red").replace('"name":', '"name"').replace("<function=", "<")],
    ]


OPTIONS = casi.Options(method="shapley")
CREDITS = [[1, 0, 2], [0, 1, 1], [0, 1], []]
TURNS = [[0, 1, 2], [0, 0, 1], [0, 1], []]
REWARDS = [1.0, 1.0, 0.0, 0.0]


def shifts(client):
    """How far each search's advantage should move, from a group made by hand."""
    rollouts = [
        casi.Rollout(
            [
                casi.Action("", [n], [0], [credit], turn=turn)
                for n, (credit, turn) in enumerate(zip(*each, strict=True))
            ],
            0.0,
        )
        for each in zip(CREDITS, TURNS, strict=True)
    ]
    group = casi.Group(rollouts, options=OPTIONS)
    return [rollout.advantages for rollout in client.assign(group).rollouts]


def tokenizer(chat_template):
    backend = bytewise("<|im_start|>", END)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, pad_token=END, chat_template=chat_template
    )


class Policy:
    """Signs a rollout's first turn with its number, to know it when the loop comes back."""

    def __init__(self, tokenizer, rollouts):
        self._tokenizer = tokenizer
        self._turns = [[f"#{n} {first}", *rest] for n, (first, *rest) in enumerate(rollouts)]

    def next_turn(self, prompt_ids, row):
        history = self._tokenizer.decode(prompt_ids)
        signed = re.search(r"#(\d+) ", history)
        turn = history[signed.end() :].count("<|im_start|>assistant") if signed else 0
        text = self._turns[int(signed[1]) if signed else row % len(self._turns)][turn]
        return self._encode(re.sub("[«»]", "", text) + END)

    def is_first_turn(self, prompt_ids):
        return not re.search(r"#\d+ ", self._tokenizer.decode(prompt_ids))

    def owners(self, row):
        """For each token that the policy wrote, the number of its search, or -1."""
        parts = re.split("[«»]", END.join([*self._turns[row], ""]))
        return np.array(
            [n // 2 if n % 2 else -1 for n, part in enumerate(parts) for _ in self._encode(part)]
        )

    def _encode(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False)

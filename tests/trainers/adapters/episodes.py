"""Two questions, each with an episode that finds its answer first and one that finds it second."""

import pytest
from transformers import PreTrainedTokenizerFast

import casi
from casi.trainers import Shaper
from harness.small_tokenizers import END, bytewise

TOKENIZER = PreTrainedTokenizerFast(
    tokenizer_object=bytewise(END),
    eos_token=END,
    pad_token=END,
    chat_template="{{ messages[0].content }}",
)
BETA = 0.5
ANSWERS = ["saffron", "wool"]
PAGES = {"spice": "It ships saffron.", "cloth": "The mill on the hill spins wool."}
# The question, the searches, the reward, and the sign of each search's shift.
EPISODES = [
    (0, ["spice", "cloth"], 1.0, [1, -1]),
    (0, ["cloth", "spice"], 0.0, [-1, 1]),
    (1, ["spice", "cloth"], 0.0, [-1, 1]),
    (1, ["cloth", "spice"], 1.0, [1, -1]),
]
SPREAD = 0.5**0.5  # of a group's rewards


def shaper(client, **settings):
    return Shaper(client, options=casi.Options(beta=BETA, kappa=3), trust=1.0, **settings)


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def prompt(question):
    """Its length differs by question, and it names the answer, which must earn nothing."""
    return encode(f"Is it {ANSWERS[question]}?")


def turns(searches):
    """What the policy wrote, and what it was then shown."""
    calls = [(f"<search>{q}</search>", f"<information>{PAGES[q]}</information>") for q in searches]
    return [(encode(a), encode(b)) for a, b in [*calls, (f"<answer>{searches[0]}</answer>", "")]]


def response(searches):
    """Its ids and loss mask."""
    ids = [token for written, shown in turns(searches) for token in written + shown]
    return ids, [n for a, b in turns(searches) for n in [1] * len(a) + [0] * len(b)]


def expected(searches, reward, signs, standardised):
    """The advantages of the policy's tokens."""
    unit = 1 if standardised else SPREAD
    plain = (reward - 0.5) / SPREAD * unit
    by_turn = zip(turns(searches), [*signs, 0], strict=True)
    numbers = [plain + BETA * unit * sign for (written, _), sign in by_turn for _ in written]
    return pytest.approx(numbers, abs=1e-5)

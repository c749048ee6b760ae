"""A marked tool's passages count only as far as the masked tokens hold them."""

import asyncio
import json
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

import casi
from casi.labels import labelled
from casi.tokens import CompletionReader
from harness.small_tokenizers import bytewise, transcript

TOKENIZER = bytewise()
READER = CompletionReader(TOKENIZER)
KEYS = [5012331, 884201, 19000412]


def filler(word, count):
    return " ".join(f"{word}{n}" for n in range(count))


PASSAGES = [
    f'"Alpha"\n{filler("alpha", 80)} ',
    f'"Bêta"\n{filler("beta", 40)} the capital is Canberra {filler("bis", 40)} ',
    f'"Gamma"\n{filler("gamma", 80)} ',
]
WORDINGS = {
    "casi's": None,
    "Search-R1's": lambda texts: "".join(
        "Doc {}(Title: {}) {}\n".format(n, *text.split("\n")) for n, text in enumerate(texts, 1)
    ),
    "JSON": json.dumps,
    "JSON in JSON": lambda texts: json.dumps(json.dumps(texts)),
    "title last": lambda texts: str(
        [dict(zip("bt", t.split("\n")[::-1], strict=True)) for t in texts]
    ),
    "wrapped": lambda texts: "\n\n".join(text.upper().replace("0 ", "0\n") for text in texts),
}


def read(run):
    calls = casi.ToolCalls()
    with calls.after("[q]"):
        shown = run()
    return READER.read(*transcript(TOKENIZER, "[q]", f"<result>{shown}</result>", "So."), calls)


def searched(cut, wording=None, texts=PASSAGES, keys=KEYS):
    found = casi.Action(keys=keys, texts=texts)
    search = casi.search_tool(lambda query: (wording(texts), found) if wording else found)
    return read(lambda: cut(search("q")))


def worth(completion, answer):
    return sum(sum(each.values) for each in labelled(completion.snapshot, casi.HoldsAnswer(answer)))


@pytest.mark.parametrize("wording", WORDINGS.values(), ids=WORDINGS)
def test_output_that_was_shown_whole_keeps_every_passage_whole(wording):
    completion = searched(str, wording)
    assert (list(completion.snapshot[0].texts), completion.truncated_calls) == (PASSAGES, 0)


@pytest.mark.parametrize("wording", WORDINGS.values(), ids=WORDINGS)
def test_a_passage_in_the_middle_that_verl_cuts_out_was_not_found(wording):
    completion = searched(lambda text: f"{text[:128]}...(truncated)...{text[-128:]}", wording)
    assert (completion.snapshot[0].keys, completion.truncated_calls) == ((KEYS[0], KEYS[2]), 1)
    assert [worth(completion, each) for each in ("Canberra", "alpha40", "alpha2")] == [0, 0, 1]


@pytest.mark.parametrize("wording", WORDINGS.values(), ids=WORDINGS)
@given(length=st.integers(0, 1700))
def test_an_answer_is_found_exactly_when_the_cut_leaves_it(wording, length):
    shown = []
    completion = searched(lambda text: shown.append(text[:length]) or shown[0], wording)
    assert worth(completion, "Canberra") == ("canberra" in shown[0].lower())


def test_a_passage_like_one_that_was_shown_is_not_taken_for_it():
    texts = [
        f"This is a page of the atlas that is all about {place}." for place in ("Oslo", "Rome")
    ]
    completion = searched(lambda text: text.split("\n")[0], texts=texts, keys=["a", "b"])
    assert completion.snapshot[0].keys == ("a",)


def test_text_without_spaces_is_cut_by_its_characters():
    texts = ["这座大桥位于长江之上，于一九五七年建成通车，连接武昌与汉阳。"]  # noqa: RUF001
    completion = searched(lambda text: text[:20], texts=texts, keys=["a"])
    assert (worth(completion, "长江"), worth(completion, "汉阳")) == (1, 0)


def test_a_tool_that_shows_only_the_start_of_each_passage_found_only_that():
    completion = searched(str, lambda texts: "\n".join(text[:99] for text in texts))
    assert (completion.snapshot[0].keys, worth(completion, "Canberra")) == (tuple(KEYS), 0)


@pytest.mark.parametrize(("summary", "value"), [("Canberra, they say.", 1), ("Not much.", 0)])
def test_a_tool_that_sums_up_its_passages_keeps_their_keys_if_the_summary_arrives(summary, value):
    completion = searched(str, lambda _: summary)
    assert (completion.snapshot[0].keys, worth(completion, "Canberra")) == (tuple(KEYS), value)
    assert searched(lambda _: "Error.", lambda _: summary).snapshot[0].keys == ()


def test_a_candidate_with_no_text_is_known_by_its_key_or_by_the_tools_whole_output():
    assert searched(lambda text: text[:20], texts=None).snapshot[0].keys == tuple(KEYS[:2])
    assert searched(str, lambda _: "Three pages.", texts=None).snapshot[0].keys == tuple(KEYS)


def test_a_result_that_came_after_the_time_out_was_not_found():
    given_up = threading.Event()

    @casi.search_tool
    def search(query):
        given_up.wait(10)
        return casi.Action(keys=KEYS, texts=PASSAGES)

    async def run():
        try:
            return await asyncio.wait_for(asyncio.to_thread(search, "q"), 0.05)
        except asyncio.TimeoutError:
            given_up.set()
            return "Too slow."

    assert worth(read(lambda: asyncio.run(run())), "Canberra") == 0


def test_a_passage_whose_accents_the_tokenizer_composed_was_shown_whole():
    texts = [unicodedata.normalize("NFD", "The ferry goes on from Málaga to Tromsø.")]
    completion = searched(lambda text: unicodedata.normalize("NFC", text), texts=texts, keys=["a"])
    assert (list(completion.snapshot[0].texts), completion.truncated_calls) == (texts, 0)


def test_a_tool_that_shows_only_titles_found_each_page_and_none_of_its_text():
    titles = ["Oslo", "A short history of the port", "Bergen"]
    texts = [f"{title}\n{filler('word', 30)} Canberra" for title in titles]
    completion = searched(str, lambda _: "; ".join(titles[:2]), texts)
    [found] = completion.snapshot
    assert (found.keys, found.texts) == (tuple(KEYS[:2]), tuple(titles[:2]))


def test_a_passage_that_was_cut_off_cannot_borrow_the_words_of_the_one_at_the_cut():
    common = "is a small town in the north of the county of Mountrail"
    texts = [f"{name} {common}, known for {filler(name, 30)}." for name in ("Ross", "Palermo")]
    completion = searched(lambda text: text[:90], texts=texts, keys=["a", "b"])
    assert completion.snapshot[0].keys == ("a",)
    starts = searched(str, lambda texts: "\n".join(t[:70] for t in texts), texts, ["a", "b"])
    assert starts.snapshot[0].keys == ("a", "b")


def test_a_summary_that_quotes_a_passage_keeps_the_answer_that_it_gives_in_its_own_words():
    texts = ["Norway is a country in the north of Europe. It is ruled from Oslo, by a fjord."]
    summary = "Norway is a country in the north, and Oslo is its capital."
    completion = searched(str, lambda _: summary, texts, ["a"])
    assert (worth(completion, "Oslo"), worth(completion, "fjord")) == (1, 0)


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_search_on_another_thread_is_noticed_beside_one_that_was_recorded(is_shown):
    search = casi.search_tool(lambda query: casi.Action(keys=[query], texts=[filler(query, 9)]))

    def run():
        with ThreadPoolExecutor() as pool:
            return search("q") + " " + pool.submit(search, "other").result() * is_shown

    assert read(run).unexplained_outputs == is_shown

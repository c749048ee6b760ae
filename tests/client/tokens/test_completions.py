import itertools
import pickle
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import casi
from casi.tokens import CompletionReader, Span, find_actions, numbered_lines, tagged
from harness.small_tokenizers import END, byte_fallback, byte_level

BYTE_LEVEL, BYTE_FALLBACK = byte_level(), byte_fallback()
SEARCH = tagged("search")


def read_pieces(pieces, find=SEARCH, mask=None):
    """Reads a completion whose tokens are exactly these strings, or bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    shown = [byte for byte in range(256) if chr(byte) in alphabet]
    letter = dict(zip(shown + sorted(set(range(256)) - set(shown)), alphabet, strict=True))
    raw = [piece.encode() if isinstance(piece, str) else piece for piece in [END, *pieces]]
    tokens = ["".join(map(letter.get, piece)) for piece in raw]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.decoder = decoders.ByteLevel()
    reader = CompletionReader(tokenizer, find, stop_ids=[0])
    return reader.read([vocabulary[token] for token in tokens[1:]], mask)


def test_a_token_belongs_to_the_first_action_that_it_overlaps():
    pieces = ["So <search", ">a", " b</search><search>c", "d<", "/search>", END]
    completion = read_pieces(pieces)
    assert completion.actions == ["a b", "cd"]
    assert completion.owners.tolist() == [-1, 0, 0, 1, -1, -1]


def test_the_bytes_of_a_character_go_together():
    shoe = [bytes([byte]) for byte in "👟".encode()]
    completion = read_pieces([*shoe, "<search>", *shoe, "</search>", *shoe, *shoe[:2]])
    assert completion.actions == ["👟"]
    assert completion.owners.tolist() == [-1] * 5 + [0] * 4 + [-1] * 7


WORDS = st.text("ab 跑步鞋👟é\u200d", min_size=1, max_size=5).map(str.strip).filter(bool)


@given(WORDS, st.lists(WORDS, max_size=4), st.data())
def test_tokens_cut_at_any_byte_follow_their_bytes(preamble, actions, data):
    parts = [(preamble, -1)]
    for index, action in enumerate(actions):
        parts += [("<search>", -1), (action, index), ("</search>", -1)]
    raw = "".join(text for text, _ in parts).encode()
    byte_owners = [owner for text, owner in parts for _ in text.encode()]
    cuts = sorted({0, len(raw), *data.draw(st.sets(st.integers(0, len(raw)), min_size=1))})
    expected = []
    for start, end in itertools.pairwise(cuts):
        run = byte_owners[start:end]
        expected.append(next((owner for owner in run if owner >= 0), -1))
    completion = read_pieces([raw[start:end] for start, end in itertools.pairwise(cuts)])
    assert completion.actions == actions
    assert completion.owners.tolist() == expected


@pytest.mark.parametrize("tokenizer", [BYTE_LEVEL, BYTE_FALLBACK], ids=["level", "fallback"])
@given(actions=st.lists(WORDS, max_size=4))
def test_an_actions_tokens_spell_it(tokenizer, actions):
    text = "想 👟 " + " ".join(f"<search>{action}</search>" for action in actions) + END
    ids = tokenizer.encode(text).ids
    completion = CompletionReader(tokenizer, SEARCH).read(ids)
    assert completion.actions == actions
    for index, action in enumerate(actions):
        owned = [i for i, owner in zip(ids, completion.owners, strict=True) if owner == index]
        assert action in tokenizer.decode(owned)
        assert "search" not in tokenizer.decode(owned)


def test_tags_that_are_special_tokens_are_seen():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["<search>", "</search>"])
    ids = tokenizer.encode("<search>z</search>").ids
    assert CompletionReader(tokenizer, SEARCH).read(ids).owners.tolist() == [-1, 0, -1]


def test_a_last_line_is_an_action_only_if_the_completion_was_not_cut_off():
    pieces = ["1.", " a", "\n", "2.", " b"]
    assert read_pieces(pieces, numbered_lines).owners.tolist() == [-1, 0, -1, -1, -1]
    finished = read_pieces([*pieces, END], numbered_lines)
    assert finished.actions == ["a", "b"]
    assert finished.owners.tolist() == [-1, 0, -1, -1, 1, -1]


def test_tool_output_is_not_read_and_no_action_straddles_it():
    pieces = ["<search>a</search>", "<search>", "<search>tool</search>", "b</search>"]
    completion = read_pieces([*pieces, "<search>c</search>"], mask=[1, 1, 0, 1, 1])
    assert completion.actions == ["a", "c"]
    assert completion.owners.tolist() == [0, -1, -1, -1, 1]


@given(st.lists(st.sampled_from(b"a\x80\xa0\xbf\xc3\xe0\xe8\xed\xf0\xff"), max_size=12))
def test_an_action_keeps_its_tokens_after_any_invalid_bytes(noise):
    completion = read_pieces([*(bytes([byte]) for byte in noise), "<search>", "é", "</search>"])
    assert completion.owners.tolist() == [-1] * len(noise) + [-1, 0, -1]


def test_invalid_bytes_do_not_hide_where_an_action_lies():
    ids = [BYTE_FALLBACK.token_to_id(token) for token in ("<0xFF>", "<0xE8>", "a")]
    ids += BYTE_FALLBACK.encode("<search>z</search>跑").ids
    completion = CompletionReader(BYTE_FALLBACK, SEARCH).read(ids)
    assert completion.actions == ["z"]
    assert completion.owners.tolist() == [
        (each == BYTE_FALLBACK.token_to_id("z")) - 1 for each in ids
    ]


@pytest.mark.parametrize(
    ("turns", "kept"),
    [([70], [64]), ([63, 1], [63, 1]), ([70, 10], [62, 10]), ([1] * 901, [1] * 900 + [0])],
)
def test_actions_past_a_limit_are_shared_text_and_counted(turns, kept):
    mask = [flag for size in turns for flag in [1] * size + [0]][:-1]
    completion = read_pieces(["<search>a</search>"] * len(mask), mask=mask)
    assert (len(completion.actions), completion.excess_actions) == (
        sum(kept),
        sum(turns) - sum(kept),
    )
    owned = [n < most for size, most in zip(turns, kept, strict=True) for n in range(size + 1)]
    assert (completion.owners >= 0).tolist() == owned[:-1]


def test_text_alone_has_the_limit_of_one_turn_unless_it_shows_tool_output():
    assert len(find_actions("<search>a</search>" * 70, SEARCH)) == 64
    assert len(find_actions("<search>a</search><information>b</information>" * 70, SEARCH)) == 70


def test_an_empty_completion_has_no_actions():
    for completion in read_pieces([]), read_pieces([END]), read_pieces(["a"], mask=[0]):
        assert completion.actions == []


def test_a_users_finder_returns_pairs_in_any_order():
    completion = read_pieces(
        ["ab", " ", "c"], lambda text: [m.span() for m in re.finditer(r"\w+", text)][::-1]
    )
    assert (completion.actions, completion.owners.tolist()) == (["ab", "c"], [0, -1, 1])


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([(0, 2), (1, 3)], "spans 0:2 and 1:3 overlap"),
        ([(1, 2), (1, 2)], "overlap"),
        ([(2, 4)], "span 2:4 is empty or out of range, in 3 characters"),
        ([(-1, 2)], "out of range"),
        ([Span(2, 2, "a")], "empty"),
        ([(0.0, 1.0)], "a finder returns Spans"),
        (["ab"], "a finder returns Spans"),
    ],
)
def test_bad_spans_are_refused(spans, message):
    with pytest.raises(casi.InvalidInputError, match=message):
        read_pieces(["abc"], lambda _: spans)


def test_bad_ids_masks_and_tokenizers_are_refused():
    reader = CompletionReader(BYTE_LEVEL, SEARCH)
    with pytest.raises(casi.InvalidInputError, match="token id is out of range"):
        reader.read([5, -100])
    assert reader.read([5, -100], [1, 0]).owners.tolist() == [-1, -1]
    with pytest.raises(casi.InvalidInputError, match="for 2 token ids"):
        reader.read([5, 6], [1])
    with pytest.raises(casi.InvalidInputError, match="cannot decode token ids"):
        CompletionReader(object(), SEARCH)
    with pytest.raises(casi.InvalidInputError, match="use a fast tokenizer"):
        CompletionReader(SimpleNamespace(decode=str), SEARCH).read([5])


def test_owners_follow_a_snapshots_keys():
    completion = read_pieces([f"<search>{action}</search>" for action in "abaca"])
    snapshot = [casi.Action(key) for key in ("b", "a", "unwritten", " a")]
    assert completion.owners_in(snapshot).tolist() == [1, 0, 3, -1, -1]


def test_a_reader_can_be_sent_to_a_worker():
    reader = CompletionReader(BYTE_LEVEL, numbered_lines, stop_ids=[BYTE_LEVEL.token_to_id(END)])
    ids = BYTE_LEVEL.encode(f"1. 跑👟{END}").ids
    assert pickle.loads(pickle.dumps(reader)).read(ids).actions == ["跑👟"]

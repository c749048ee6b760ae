import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from casi.credit.keys import key_spans, key_words, representatives

key = st.text(st.characters(min_codepoint=1, codec="utf-8"), min_size=1, max_size=25)


def words_of(keys):
    packed = "".join(key + "\0" for key in keys).encode()
    return key_words(packed, *key_spans(packed))


@given(st.lists(key, min_size=1), st.sampled_from(["", "x" * 7, "x" * 100]))
def test_words_sort_by_code_point(keys, prefix):
    keys = [prefix + key for key in keys]
    order = np.lexsort(words_of(keys).byteswap().T[::-1])
    assert [keys[i] for i in order] == sorted(keys)


def test_entries_share_a_representative_exactly_when_rollout_and_key_agree():
    rng = np.random.default_rng(0)
    keys = [f"document-{n}" for n in rng.integers(3000, size=50_000)]
    rollouts = np.sort(rng.integers(20, size=len(keys)))
    pairs = list(zip(rollouts.tolist(), keys, strict=True))
    chosen = representatives(words_of(keys), rollouts)
    assert [pairs[i] for i in chosen] == pairs
    assert len(set(chosen)) == len(set(pairs))

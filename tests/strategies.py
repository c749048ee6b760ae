"""Small groups with many ties, repeats, empty lists and awkward keys."""

from hypothesis import strategies as st

import casi

KEYS = ["a", "b", "B", "ab", "é", "\uffff", "😀", 7, 10, "9", "12345678", "123456789", "12345678é"]
LONG_KEYS = ["k" * 70, "k" * 70 + "a"]
SCORES = st.sampled_from([-2.5, -0.0, 0.0, 1.0, 1.5, 3.0])
VALUES = st.sampled_from([-3.0, -0.5, 0.0, 0.1, 1.0, 2.0, 7.25])

options = st.builds(
    casi.Options,
    backend=st.sampled_from(["pr_filter", "pr_rerun"]),
    method=st.sampled_from(["shapley", "shapley", "singleton", "loo", "banzhaf", "broadcast"]),
    fusion=st.sampled_from(["none", "max", "rrf"]),
    top_k=st.sampled_from([1, 2, 3, 5, 100]),
    discount=st.sampled_from(["none", "dcg"]),
    beta=st.sampled_from([0.2, 1.5]),
    kappa=st.sampled_from([0.25, 1.0, 50.0]),
    baseline=st.sampled_from(["auto", "auto", "rollout", "group"]),
)


@st.composite
def rollouts(draw, fusion, least_actions=0, turns=False):
    keys = KEYS + LONG_KEYS * draw(st.booleans())
    scores = {key: draw(SCORES) for key in keys}
    values = {key: draw(VALUES) for key in keys}
    actions = []
    for _ in range(draw(st.integers(least_actions, 5))):
        found = draw(st.lists(st.sampled_from(keys), max_size=7))
        own = [scores[key] if fusion == "none" else draw(SCORES) for key in found]
        unscored = fusion == "rrf" and draw(st.booleans())
        actions.append(
            casi.Action("", found, None if unscored else own, [values[k] for k in found])
        )
    if turns and draw(st.integers(0, 4)):  # one rollout in five gives none, beside others that do
        numbers = sorted(draw(st.sampled_from([0, 1, 2, 7])) for _ in actions)
        for action, number in zip(actions, numbers, strict=True):
            action.turn = number
    return casi.Rollout(actions, draw(VALUES))


@st.composite
def groups(draw, options=options, least_actions=0, turns=True, size=(1, 3)):
    chosen = draw(options)
    each = rollouts(chosen.fusion, least_actions, turns and draw(st.booleans()))
    return casi.Group(draw(st.lists(each, min_size=size[0], max_size=size[1])), options=chosen)

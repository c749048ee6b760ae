"""Tables, their pools and the built-in evaluator's values, each held to the definition."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from casi.credit import top_k
from casi.credit.pools import rank_pools
from casi.credit.subsets import every_subset
from casi.credit.table import tabulate
from tests import definition, strategies
from tests.client.credit.direct import snapshots_of, tables_of


def rows_of(group, tables):
    """Each rollout's table, row, actions and the key of each column."""
    snapshots = snapshots_of(group)
    for table in tables:
        for row, position in enumerate(table.positions):
            listed = snapshots[position].decoded_keys()
            keys = [listed[entry] for entry in table.entries[row, : table.widths[row]]]
            yield table, row, group.rollouts[position].actions, keys


@given(strategies.groups())
def test_a_table_says_who_found_what_and_in_which_turn(group):
    tables = list(tabulate(snapshots_of(group), group.options.fusion, None))
    positions = np.concatenate([table.positions for table in tables])
    assert sorted(positions) == list(range(len(group.rollouts)))
    for table, row, actions, keys in rows_of(group, tables):
        values = {key: value for key, _, value in definition.pool(actions, table.fusion)}
        assert sorted(keys) == sorted(values)
        assert table.values[row, : len(keys)].tolist() == [values[key] for key in keys]
        for action, found in zip(actions, table.found[row], strict=True):
            assert {keys[column] for column in np.flatnonzero(found)} == set(map(str, action.keys))
        turns = [[action.turn for action in actions[turn.actions]] for turn in table.turns]
        assert [number for turn in turns for number in turn] == [action.turn for action in actions]
        assert len(turns) == max(len({action.turn for action in actions}), 1)
        assert all(len(set(turn)) <= 1 for turn in turns)


@given(strategies.groups(), st.sampled_from([None, 1, 3]))
def test_pools_have_the_defined_order_and_scores_down_to_the_depth(group, depth):
    tables = tabulate(snapshots_of(group), group.options.fusion, depth)
    for table, row, actions, keys in rows_of(group, tables):
        (pools,) = rank_pools(table, every_subset(len(actions)))
        for mask, present in enumerate(pools.present[row]):
            columns, scores = pools.columns[row, mask, present], pools.scores[row, mask, present]
            chosen = [action for i, action in enumerate(actions) if mask >> i & 1]
            expected = [each[:2] for each in definition.pool(chosen, table.fusion)[:depth]]
            assert list(zip([keys[c] for c in columns], scores.tolist(), strict=True)) == expected


@given(strategies.groups())
def test_the_built_in_evaluator_gives_the_defined_values_and_gains(group):
    options = replace(group.options, backend="pr_rerun")
    for table, row, actions, keys in rows_of(group, tables_of(group)):
        every = every_subset(len(actions))
        values = top_k.subset_values(table, every, options.discount)[row]
        assert values == pytest.approx(np.array(definition.subset_values(actions, options), float))
        if actions:  # the path for a few subsets gives the same bits as that for all
            few = top_k.subset_values(table, every[1::2], options.discount)[row]
            assert few.tolist() == values[1::2].tolist()
        gains = definition.gains(actions, options)
        got = top_k.column_gains(table, options.discount)[row, : len(keys)]
        assert got == pytest.approx([float(gains.get(key, 0)) for key in keys])

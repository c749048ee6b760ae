"""How much a rollout takes, known before it is done. A unit of work is a nanosecond or two."""

from __future__ import annotations

from casi import limits
from casi_server.credit.rules import Rules

_ESTIMATE = 2**23
_PERMUTATION = 2**18


def lists_every_subset(actions: int, rules: Rules) -> bool:
    """Whether every subset of this many actions can be valued, whatever their pools."""
    if rules.built_in:
        return actions <= limits.MAX_EXACT_ACTIONS
    return (1 << actions) - 1 <= rules.options.max_evaluations


def subsets_needed(actions: int, rules: Rules) -> int:
    """The non-empty subsets whose values the method is defined by, or at most samples."""
    options = rules.options
    every = (1 << actions) - 1
    if options.return_subset_values:
        return every
    if options.method == "shapley":
        return every if lists_every_subset(actions, rules) else options.max_evaluations
    if options.method == "permutation":
        return min(options.permutations * actions, every)
    return min(1 if options.method == "broadcast" else actions + 1, every)


def work(actions: int, entries: int, candidates: int, rules: Rules) -> int:
    """For a rollout that lists `entries` candidates, of which `candidates` can count."""
    options = rules.options
    subsets, fitting = subsets_needed(actions, rules), 0
    if options.method == "permutation":
        fitting = _PERMUTATION + 64 * options.permutations * actions
    elif options.method == "shapley" and options.backend == "pr_rerun":
        fitting = 0 if lists_every_subset(actions, rules) else _ESTIMATE
    elif options.method == "shapley" and not options.return_subset_values:
        subsets = actions  # the closed form
    return 32 * entries + subsets * (candidates + 64) + fitting

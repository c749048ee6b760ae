import math

from casi.context import Round
from casi.context.measures import distinct_passages, effective_context_ratio, portfolio_recall


def written(answer="", **shares):
    return Round(answer, list(shares), list(shares.values()), [], [], 0.0)


def test_recall_counts_a_unit_once_whichever_answer_or_alias_asserts_it():
    rounds = [written("Cesar Chavez did."), written("It was Chavez, on July 9, 2003.")]
    units = [["Chavez", "Cesar Chavez"], "july 9 2003", ["Huerta"], "A"]
    assert portfolio_recall(rounds, units) == 0.5


def test_an_alias_does_not_span_two_answers():
    assert portfolio_recall([written("New"), written("York")], ["New York"]) == 0


def test_ecr_counts_passages_that_reach_a_tenth_of_a_rounds_top():
    rounds = [written(a=0.85, b=0.09, c=0.06), written(a=1.0, d=0.0), written(e=0.0)]
    assert distinct_passages(rounds) == 5
    assert effective_context_ratio(rounds) == 2 / 5


def test_undefined_measures_are_not_zero():
    assert math.isnan(portfolio_recall([written("x")], None))
    assert math.isnan(effective_context_ratio([written("x")]))


def test_blank_gold_answers_do_not_lower_recall():
    rounds = [Round("Basalt and granite.", [], [], [], [], 0.0)]
    assert portfolio_recall(rounds, ["basalt", "granite", "", [" "], []]) == 1
    assert math.isnan(portfolio_recall(rounds, [""]))

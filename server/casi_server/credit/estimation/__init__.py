"""Shapley credit for a rollout that has too many subsets to value them all."""

from casi_server.credit.estimation.design import Design, Outline
from casi_server.credit.estimation.permutation import design_permutation
from casi_server.credit.estimation.shapley import design_shapley

__all__ = ["Design", "Outline", "design_permutation", "design_shapley"]

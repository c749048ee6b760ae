"""Shapley credit for a rollout that has too many subsets to value them all."""

from casi_server.credit.estimation.permutation import plan_permutation
from casi_server.credit.estimation.sample_plan import Overlap, SamplePlan
from casi_server.credit.estimation.shapley import plan_shapley

__all__ = ["Overlap", "SamplePlan", "plan_permutation", "plan_shapley"]

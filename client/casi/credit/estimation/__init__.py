"""Shapley credit for a turn that has too many subsets to value them all.

1. `selection` picks each of the first 256 subsets as the one expected to say the most about the
   credits, going by how the actions' candidates overlap and by their values. Any further subsets
   are random, each with its complement. A subset whose pool is already chosen is free.
2. `surrogate` fits a Gaussian process, which predicts a subset's value from those of similar
   subsets, and learns which of the `kernels` matter.
3. `quadrature` takes the Shapley value of the game that has the true value where it is known, and
   the prediction elsewhere.

Standard errors come from leaving out each valued subset together with its complement, and from
the sampling in step 3. `permutation` is the paper's simpler estimator.
"""

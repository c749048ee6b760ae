"""What beta and kappa do to the advantages."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from casi.audit.batches import Batch
from casi.audit.samples import Samples
from casi.audit.study import Study
from casi.bootstrap import Interval


@dataclass(frozen=True)
class Shaping:
    kappa: float
    at_bound: Interval
    """The share of offsets that are -kappa or kappa."""
    sign_changes: dict[str, Interval]
    """By beta: the share of advantages whose sign is not their rollout's, unless that is 0."""


def measure_shaping(batch: Batch, samples: Samples, study: Study) -> None:
    base = batch.base_advantages
    signed = base[:, 0] != 0
    for kappa, offsets in batch.offsets.items():
        rounding = 1e-12 * (kappa + np.abs(base))
        samples.add(("at bound", kappa), batch.groups, np.abs(offsets) >= kappa - rounding)
        for beta in study.betas if signed.any() else ():
            changed = (base + beta * offsets) * np.sign(base) < -beta * rounding
            samples.add(("sign change", kappa, beta), batch.groups[signed], changed[signed])


def summarise_shaping(samples: Samples, study: Study) -> list[Shaping]:
    return [
        Shaping(
            kappa,
            samples.mean(("at bound", kappa)),
            {f"{beta:g}": samples.mean(("sign change", kappa, beta)) for beta in study.betas},
        )
        for kappa in study.kappas
    ]

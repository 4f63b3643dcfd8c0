"""ROUT: a robust fit, a false-discovery test of its residuals, and a plain fit of the rest.

The method is Motulsky and Brown's (2006, BMC Bioinformatics 7:123). It needs no sigma, and unlike
k-sigma clipping it judges the points by a fit that the outliers have not pulled.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
lazy from scipy.special import stdtr, stdtrit

from jaxfit.batch.job import Job, Outcome
from jaxfit.batch.priors import solve_with_priors
from jaxfit.inference.fits import Fits, group_labels, group_total, has_solution
from jaxfit.inference.residuals import misfits
from jaxfit.noise.robust import Lorentzian
from jaxfit.solver.clipping import OVERCLIPPED
from jaxfit.status import Status

_TESTED = 0.3  # the share of the points, those farthest from the fit, that can be outliers


def fit_with_rout(job: Job, fdr: float, progress: Callable[[int], Any] | None = None) -> Fits:
    """The fits without the outliers that are found at this false-discovery rate."""
    curves = job.curves
    robust = Fits.of(*solve_with_priors(_robust(job), progress))
    present = curves.present()
    kept = present & ~_outliers(robust, present, fdr)

    columns = curves.columns | {"where": kept.reshape(curves.columns["y"].shape)}
    rest, (solution, _, lengths), start = solve_with_priors(
        replace(job, curves=replace(curves, columns=columns))
    )
    offered = curves.total(present)
    clipped = (offered - curves.total(kept)).astype(solution.n_clipped.dtype)
    over = (clipped > OVERCLIPPED * offered) & (solution.status <= Status.UNDETERMINED)
    status = np.where(over, int(Status.OVERCLIPPED), solution.status)
    outcome = Outcome(solution._replace(status=status, n_clipped=clipped), kept, lengths)
    return Fits.of(replace(rest, curves=curves), outcome, start)


def _robust(job: Job) -> Job:
    """The job under the Lorentzian loss, whose scale is one more parameter."""
    noise = Lorentzian("cauchy", job.noise, True, absolute=job.noise.absolute)
    parameters = replace(job.parameters, names=(*job.names, "loss_scale"), n_settings=1)

    def extended(rows: np.ndarray, value: float) -> np.ndarray:
        return np.vstack([rows, np.full((1, rows.shape[1]), value)])

    return replace(
        job,
        setup=job.setup._replace(objective=noise, parameters=parameters, linear=False),
        start=extended(job.start, 1),
        low=extended(job.low, np.nan),
        high=extended(job.high, np.nan),
        inputs={name: extended(rows, 0) for name, rows in job.inputs.items()},
    )


def _outliers(robust: Fits, present: np.ndarray, fdr: float) -> np.ndarray:
    """Flat. The k-th farthest of a group's N points, and all beyond it, go if its p < fdr·k/N.

    p is two-sided, for t = residual/RSDR with the fit's degrees of freedom.
    """
    curves, solution = robust.job.curves, robust.solution
    outliers = np.zeros_like(present)
    curve = np.repeat(np.arange(len(curves)), curves.lengths)
    dof = np.where(has_solution(robust) & (solution.dof > 0), solution.dof, np.nan).astype(float)
    with np.errstate(all="ignore"):
        t = np.abs(misfits(robust)) / robust.values[-1, curve]
    # Few points pass even the laxest threshold, and only they need be ranked.
    laxest = stdtrit(np.nanmax(dof, initial=1), 1 - fdr / 2)
    points = np.flatnonzero(present & (t > laxest) & (dof[curve] > 0))
    group = group_labels(robust)[curve[points]]
    order = np.lexsort((-t[points], group))
    points, group = points[order], group[order]

    rank = np.arange(len(points)) - np.searchsorted(group, group) + 1
    count = group_total(robust, solution.n_points)[curve[points]]
    tested = rank <= count - np.floor((1 - _TESTED) * count) + 1
    significant = tested & (2 * stdtr(dof[curve[points]], -t[points]) < fdr * rank / count)
    last = np.zeros(group.max(initial=0) + 1, int)
    np.maximum.at(last, group[significant], rank[significant])
    outliers[points[rank <= last[group]]] = True
    return outliers

"""``compare``: which of two models the same data prefer."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxfit.batch.strategy import solve
from jaxfit.data.arrays import group_sums
from jaxfit.inference.fits import Fits, group_labels, group_total, has_solution, in_split_group
from jaxfit.inference.likelihood import information_criterion, nested_p_value
from jaxfit.inference.refits import obstacle, settled
from jaxfit.inference.tables import Record

_OF_THE_MODEL = "x", "offset", "where"  # the columns in which two fits of the same data may differ


class Comparison(Record):
    """Two fits of the same data, ``a`` and ``b``, as arrays in the batch's shape."""

    aic_a: np.ndarray
    """The AIC of ``a``."""
    aic_b: np.ndarray
    """That of ``b``."""
    delta_aic: np.ndarray
    """``aic_b - aic_a``, which is negative where it favours ``b``."""
    bic_a: np.ndarray
    """The BIC of ``a``."""
    bic_b: np.ndarray
    """That of ``b``."""
    delta_bic: np.ndarray
    """``bic_b - bic_a``."""
    test: str
    """Which test is made: ``"F"`` or ``"likelihood ratio"``."""
    statistic: np.ndarray
    """That test's statistic."""
    extra: np.ndarray
    """How many more parameters the larger model has."""
    dof: np.ndarray
    """The degrees of freedom that it leaves."""
    p_value: np.ndarray
    """The chance that the extra parameters would gain this much if the smaller model were true."""

    per_curve = (
        *("aic_a", "aic_b", "delta_aic", "bic_a", "bic_b", "delta_bic"),
        *("statistic", "extra", "dof", "p_value"),
    )
    """The names of the numbers that each curve has one of."""
    _others = ("test",)

    def __init__(self, fits: Fits, test: str, numbers: dict[str, np.ndarray]) -> None:
        self._fits, self.test = fits, test
        vars(self).update({name: fits.shaped(values) for name, values in numbers.items()})


def compare_fits(a: Fits, b: Fits) -> Comparison:
    _check_alike(a, b)
    comparable = has_solution(a) & has_solution(b) & _same_points(a, b)
    if a.parameters.n_settings:
        a, b = _at_one_scale(a, b)
    if a.groups is not None or b.groups is not None:
        labels = _common_groups(a, b)
        lopsided = ~comparable & (has_solution(a) | has_solution(b))
        comparable &= group_sums(labels, lopsided) == 0
        a, b = _pooled(a, labels), _pooled(b, labels)

    numbers: dict[str, np.ndarray] = {}
    for name in "aic", "bic":
        first, second = information_criterion(a, name), information_criterion(b, name)
        with np.errstate(invalid="ignore"):
            numbers |= {f"{name}_a": first, f"{name}_b": second, f"delta_{name}": second - first}
    estimated = a.noise.estimates_dispersion
    numbers |= _test(a, b, numbers["delta_aic"], estimated)
    numbers = {name: np.where(comparable, values, np.nan) for name, values in numbers.items()}
    return Comparison(a, "F" if estimated else "likelihood ratio", numbers)


def _test(a: Fits, b: Fits, delta_aic: np.ndarray, estimated: bool) -> dict[str, np.ndarray]:
    added = (a.solution.dof - b.solution.dof).astype(float)
    extra, dof = abs(added), np.minimum(a.solution.dof, b.solution.dof)
    dispersion = np.where(added > 0, b.solution.dispersion, a.solution.dispersion)
    if estimated:
        fall = group_total(a, a.solution.data_cost) - group_total(b, b.solution.data_cost)
    else:  # only the full likelihood puts a cost with a scatter on the footing of one without
        fall = 2 * added - delta_aic
    testable = (extra > 0) & (dispersion < np.inf)
    gain = np.where(testable, np.maximum(np.sign(added) * fall, 0), np.nan)
    p_value = nested_p_value(gain, extra, dispersion, dof, estimated)
    with np.errstate(all="ignore"):
        if len(a.parameters.free_in_noise) != len(b.parameters.free_in_noise):
            # No scatter is the edge of its range: half of the fits that lack one end there.
            fewer = np.where(extra > 1, nested_p_value(gain, extra - 1, dispersion, dof, False), 0)
            p_value = np.where(gain <= 0, 1, (p_value + fewer) / 2)
        statistic = np.where(gain == 0, 0, gain / dispersion / (extra if estimated else 1))
    return {"statistic": statistic, "extra": extra, "dof": dof, "p_value": p_value}


def _check_alike(a: Fits, b: Fits) -> None:
    for fits in a, b:
        if in_split_group(fits).any():
            raise ValueError("compare needs every curve of a global fit: index its answer instead.")
    if a.shape != b.shape:
        raise ValueError(
            f"compare needs the same curves, but the shapes are {a.shape} and {b.shape}."
        )
    if a.keys is not None and b.keys is not None and not _same_keys(a.keys, b.keys):
        raise ValueError("compare needs the same curves in the same order, but the keys differ.")
    if (a.noise.absolute, a.noise.distribution) != (b.noise.absolute, b.noise.distribution):
        raise ValueError(
            f"compare needs one noise model, but the fits use {a.noise.description} and "
            f"{b.noise.description}."
        )


def _same_keys(a: Any, b: Any) -> bool:
    return a.equals(b) or repr(a.to_pydict()) == repr(b.to_pydict())  # NaN is a key too


def _same_points(a: Fits, b: Fits) -> np.ndarray:
    """Which curves kept the same points in both fits. Different data are a fault in the call."""
    if not (a.snapshot and b.snapshot):
        return a.solution.n_points == b.solution.n_points
    curves, other = a.job.curves, b.job.curves
    if not np.array_equal(curves.lengths, other.lengths):
        raise ValueError("compare needs the same data, but the curves differ in length.")
    both, first, second = a.used_points & b.used_points, curves.flat(), other.flat()
    for name in sorted({*first, *second} - {*_OF_THE_MODEL}):
        if name not in first or name not in second:
            differs = True
        elif name == "y_cov":
            differs = not np.array_equal(first[name], second[name], equal_nan=True)
        else:
            differs = bool((both & (first[name] != second[name])).any())
        if differs:
            raise ValueError(f"compare needs the same data, but the fits differ in {name}.")
    return curves.total(a.used_points != b.used_points) == 0


def _at_one_scale(a: Fits, b: Fits) -> tuple[Fits, Fits]:
    """Costs under a loss compare only at one scale, so the smaller model takes the larger's."""
    if np.array_equal(a.values[-1], b.values[-1], equal_nan=True):
        return a, b
    if a.solution.dof.sum() < b.solution.dof.sum():
        return _at_one_scale(b, a)[::-1]
    if reason := obstacle(a):
        raise ValueError(f"To compare robust fits {reason}.")
    job = replace(settled(a), start=np.vstack([np.nan_to_num(a.values[:-1], nan=1), b.values[-1]]))
    return replace(a, solution=solve(job)[0].solution), b


def _common_groups(a: Fits, b: Fits) -> np.ndarray:
    """The groups of whichever fit has the larger ones."""
    sides = group_labels(a), group_labels(b)
    for coarse, fine in sides, sides[::-1]:
        _, firsts, inverse = np.unique(fine, return_index=True, return_inverse=True)
        if (coarse == coarse[firsts][inverse]).all():
            return coarse
    raise ValueError("compare needs each group of one global fit to lie within one of the other's.")


def _pooled(fits: Fits, labels: np.ndarray) -> Fits:
    """The fit as if these curves had been fitted together, with one variance among them."""
    if fits.groups is not None and np.array_equal(fits.groups, labels):
        return fits
    solution = fits.solution
    share = solution.dof / group_total(fits, np.ones_like(solution.cost))
    pooled = replace(fits, groups=labels, remembered={})
    dof = group_total(pooled, share).round()
    with np.errstate(all="ignore"):
        dispersion = group_total(pooled, np.where(share > 0, share * solution.dispersion, 0)) / dof
    dispersion = dispersion if fits.noise.estimates_dispersion else solution.dispersion
    return replace(pooled, solution=solution._replace(dof=dof, dispersion=dispersion))

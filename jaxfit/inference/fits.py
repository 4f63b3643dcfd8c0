"""The numbers that a fit leaves behind. ``FitResult`` adds what can be worked out from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import jax
import numpy as np
lazy import pyarrow as pa

from jaxfit.batch.job import Job, Outcome, join_labels, subset
from jaxfit.batch.map_curves import per_point
from jaxfit.batch.predictors import read_predictors, read_setting
from jaxfit.batch.rounding import check_rounding
from jaxfit.batch.snapshot import Snapshot
from jaxfit.batch.source import Source
from jaxfit.data.curves import PLAIN, Curves, Form
from jaxfit.data.labels import Labels, by_dimension, is_labelled
from jaxfit.data.units import convert_difference, split
from jaxfit.models.base import Model
from jaxfit.models.complex import Parts
from jaxfit.noise.base import Noise
from jaxfit.parameters import Parameters
from jaxfit.solver.covariance import Solution
from jaxfit.solver.problem import Setup
from jaxfit.status import Status


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """The fields are flat, with the curves on their last axis; the properties have their shape."""

    source: Source
    setup: Setup
    shape: tuple[int, ...]
    solution: Solution  # of the free parameters, in the solver's order
    start: np.ndarray  # (all parameters, curves): read for the fixed ones
    groups: np.ndarray | None
    kept: np.ndarray | None  # flat, after clipping
    snapshot: Snapshot | None
    derived: Mapping[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # and errors
    remembered: Mapping[str, np.ndarray] = field(default_factory=dict)  # statistics of dropped data
    keys: Any = None  # a pyarrow.Table with a row per curve
    coords: Any = None  # an xarray.DataArray in the batch's shape
    form: Form = PLAIN
    quantities: Mapping[str, Any] = field(default_factory=dict)  # each Quantity behind `derived`

    @classmethod
    def of(cls, job: Job, outcome: Outcome, start: np.ndarray) -> Self:
        check_rounding(job, outcome.solution, start)
        return cls(
            job.source,
            job.setup,
            job.curves.shape,
            _in_order(job, outcome.solution),
            start,
            job.groups,
            outcome.kept,
            Snapshot.of(job),
            form=job.curves.form,
        )

    @property
    def model(self) -> Model:
        model = self.source.model
        return model.function.model if isinstance(model.function, Parts) else model

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters, in the order of ``cov``."""
        return self.parameters.reported

    @property
    def parameters(self) -> Parameters:
        return self.setup.parameters

    @property
    def noise(self) -> Noise:
        return self.setup.objective  # type: ignore[return-value]

    @property
    def job(self) -> Job:
        """The request, with its points. In a large batch, checking those takes a pass over them."""
        job = self.request
        if self.snapshot:
            self.snapshot.check()
        return job

    @property
    def request(self) -> Job:
        """``job``, for whatever does not read the values of its points."""
        if self.snapshot is None:
            raise ValueError("This needs the fitted points, and this result does not hold them.")
        return self.snapshot.job

    @cached_property
    def values(self) -> np.ndarray:
        """``(all parameters, curves)`` as the solver holds them: see ``jaxfit.parameters``."""
        if self._all_free and not self.parameters.n_settings:
            return self.solution.params
        values = np.array(self.start, self.solution.params.dtype)
        values[list(self.parameters.free)] = self.solution.params
        if self.parameters.n_settings:
            values[len(self.names) :] = self.solution.noise_settings
        return values

    @cached_property
    def params(self) -> dict[str, Any]:
        rows = dict(zip(self.names, self.values, strict=False))
        for index in self.parameters.squared:
            rows[self.names[index]] = np.sqrt(self.values[index])
        rows.update({name: pair[0] for name, pair in self.derived.items()})
        return {name: self.shaped(row) for name, row in rows.items()}

    @cached_property
    def stderr(self) -> dict[str, Any]:
        rows = {name: np.sqrt(self.covariance[i, i]) for i, name in enumerate(self.names)}
        rows.update({name: pair[1] for name, pair in self.derived.items()})
        return {name: self.shaped(row) for name, row in rows.items()}

    @cached_property
    def at_bound(self) -> dict[str, Any]:
        rows = np.zeros((len(self.names), prod(self.shape)), bool)
        rows[list(self.parameters.free)] = self.solution.at_bound
        return {name: self.shaped(row) for name, row in zip(self.names, rows, strict=True)}

    @cached_property
    def covariance(self) -> np.ndarray:
        """``(P, P, curves)``, in the order of ``names``. A tied parameter's part is zero."""
        if self._all_free and not self.parameters.squared:
            return self.solution.cov
        size, free = len(self.names), list(self.parameters.free)
        cov = np.zeros((size, size, prod(self.shape)), self.solution.cov.dtype)
        cov[np.ix_(free, free)] = self.solution.cov
        for i in {*self.parameters.squared} & {*free}:
            # The solver fits the variance. At zero, the error of its root is the root of its error.
            with np.errstate(all="ignore"):
                variance = self.values[i]
                slope = np.where(variance > 0, 0.5 / np.sqrt(variance), cov[i, i] ** -0.25)
                cov[i] *= slope
                cov[:, i] *= slope
        return cov

    @cached_property
    def status(self) -> Any:
        codes = self.shaped(self.solution.status.astype(np.int8))
        return codes if self.shape else Status(codes)

    @property
    def ok(self) -> Any:
        return self.shaped(self.solution.status == Status.CONVERGED)

    @property
    def chi2(self) -> Any:
        return self.shaped(self.solution.chi2)

    @property
    def dof(self) -> Any:
        return self._count(self.solution.dof)

    @property
    def n_points(self) -> Any:
        return self._count(self.solution.n_points)

    @property
    def n_clipped(self) -> Any:
        return self._count(self.solution.n_clipped)

    @property
    def iterations(self) -> Any:
        return self._count(self.solution.iterations)

    @property
    def x_min(self) -> Any:
        return self.shaped(self.solution.x_min)

    @property
    def x_max(self) -> Any:
        return self.shaped(self.solution.x_max)

    @cached_property
    def used_points(self) -> np.ndarray:
        """``used``, flat."""
        return self.job.curves.present() if self.kept is None else self.kept

    @property
    def residuals(self) -> Any:
        """y minus the fitted mean, for each point."""
        curves = self.job.curves
        columns = curves.flat()
        mean = self.mean_at(curves) * self.noise.exposure(columns)
        return curves.shaped(columns["y"] - mean)

    def predict(self, x: Any, offset: Any = None) -> Any:
        """The fitted curves at ``x``, which broadcasts against ``(..., M)`` for a batch ``(...)``.

        For ``fit_linear``, ``x`` is a design matrix, and a GLM gives the mean.
        """
        curves, single = self.points_at(x, offset)
        found = curves.shaped(self.mean_at(curves))
        return found[..., 0][()] if single else found

    def points_at(self, x: Any, offset: Any = None) -> tuple[Curves, bool]:
        """New x for every curve, and whether it was a single value."""
        several = isinstance(x, tuple)
        given = [*(x if several else [x]), offset]
        *parts, offset = by_dimension(given, self.coords, self.form.dims)
        link = "identity" if self.noise.predictor_is_mean else "other"
        x, form = tuple(parts) if several else parts[0], self.form
        if self.keys is not None and self.keys.num_columns and any(map(is_labelled, parts)):
            form = replace(form, labels=Labels.of_keys(self.keys))
        return read_predictors(self.source, self.shape, form, x, offset, link)

    def setting_at(self, curves: Curves, name: str, value: Any) -> np.ndarray:
        """The ``sigma`` or ``trials`` that was given for these curves' points, flat."""
        return read_setting(curves, name, *by_dimension([value], self.coords, self.form.dims))

    def along_x(self, name: str, length: Any) -> Any:
        """A length along x, such as a period, as a number in x's unit if it has one of its own."""
        number, unit = split(name, length)
        if unit is None:
            return length
        return convert_difference(name, number, unit, self.form.units.x[0])[()]

    def mean_at(self, curves: Curves) -> np.ndarray:
        """The fitted mean at each of these curves' points, flat."""
        value = per_point(self.source, curves, self.values[: len(self.model.names)])
        if "offset" in curves.columns:
            value = value + curves.flat()["offset"]
        return self.noise.mean(value)

    def shaped(self, values: np.ndarray) -> Any:
        """A flat value per curve in the batch's shape: a scalar for a single curve."""
        return values.reshape(self.shape)[()]

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("The fit of a single curve has no length.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        """The result for some of the curves, indexed as the batch is."""
        self.form.labels.check_mask(index)
        chosen = np.asarray(np.arange(prod(self.shape)).reshape(self.shape)[index])
        rows = chosen.ravel()
        solution, derived, remembered, start = jax.tree.map(
            lambda array: array[..., rows],
            (self.solution, list(self.derived.values()), dict(self.remembered), self.start),
        )
        kept = None
        if self.snapshot and self.kept is not None:
            kept = self.kept[self.request.curves.points_of(rows)]
        return replace(
            self,
            shape=chosen.shape,
            solution=solution,
            start=start,
            groups=subset(self.groups, rows),
            kept=kept,
            snapshot=self.snapshot.take(chosen) if self.snapshot else None,
            derived=dict(zip(self.derived, derived, strict=True)),
            remembered=remembered,
            keys=None if self.keys is None else self.keys.take(rows),
            coords=None if self.coords is None else self.coords[index],
            form=self.form.take(chosen),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """One flat result from several fits of the same model with the same options."""
        first = parts[0]
        known = set.intersection(*(set(part.remembered) for part in parts))
        solution, derived, remembered, start = jax.tree.map(
            lambda *arrays: np.concatenate(arrays, -1),
            *(
                (p.solution, list(p.derived.values()), {k: p.remembered[k] for k in known}, p.start)
                for p in parts
            ),
        )
        keys = None
        if first.keys is not None:
            keys = pa.concat_tables([part.keys for part in parts])
        whole = all(part.snapshot for part in parts)
        clipped = any(part.kept is not None for part in parts)
        return replace(
            first,
            shape=solution.status.shape,
            solution=solution,
            start=start,
            groups=join_labels([part.groups for part in parts]),
            kept=np.hstack([p.used_points for p in parts]) if whole and clipped else None,
            snapshot=Snapshot.of(Job.concatenate([part.job for part in parts])) if whole else None,
            derived=dict(zip(first.derived, derived, strict=True)),
            remembered=remembered,
            keys=keys,
            coords=None,
            form=Form.concatenate([part.form for part in parts]),
        )

    @property
    def _all_free(self) -> bool:
        return self.parameters.free == tuple(range(len(self.names)))

    def _count(self, values: np.ndarray) -> Any:
        return self.shaped(values.astype(np.int64))


def _in_order(job: Job, solution: Solution) -> Solution:
    """The solution with a model's interchangeable terms sorted, if the call treats them alike."""
    model, parameters = job.source.model, job.parameters
    if not model.interchangeable or model.ties:
        return solution
    terms = np.array([model.indices(term) for term in model.interchangeable])
    shared = np.isin(terms, parameters.shared)
    alike = {*terms.flat} <= {*parameters.free} - {*parameters.priors} and (
        shared == shared[0]
    ).all()
    if not alike or (shared.any() and not shared[0, 0]):
        return solution
    if not all(np.isnan(given[terms]).all() for given in (job.start, job.low, job.high)):
        return solution

    places = np.vectorize(parameters.free.index)(terms)
    rows = np.repeat(np.arange(len(parameters.free))[:, None], len(job.curves), 1)
    rows[places] = places[solution.params[places[:, 0]].argsort(0, kind="stable")].swapaxes(1, 2)
    curves = np.arange(len(job.curves))
    return solution._replace(
        params=solution.params[rows, curves],
        cov=solution.cov[rows[:, None], rows, curves],
        at_bound=solution.at_bound[rows, curves],
    )


def has_solution(fits: Fits) -> np.ndarray:
    return ~np.isnan(fits.solution.cost)


def group_labels(fits: Fits) -> np.ndarray:
    return np.arange(len(fits.solution.cost)) if fits.groups is None else fits.groups


def group_total(fits: Fits, values: np.ndarray) -> np.ndarray:
    """For each curve, the sum over its group's fitted curves."""
    if fits.groups is None:
        return values
    fitted = has_solution(fits)
    totals = np.bincount(fits.groups, np.where(fitted, values, 0))
    return np.where(fitted, totals[fits.groups], np.nan)


def whole_group(fits: Fits, name: str) -> np.ndarray:
    """The group's "chi2", "n_points" or number of "curves", even if indexing has split it."""
    if f"group_{name}" in fits.remembered:
        return fits.remembered[f"group_{name}"]
    own = np.ones_like(fits.solution.cost) if name == "curves" else getattr(fits.solution, name)
    return group_total(fits, own)


def totals_to_remember(fits: Fits) -> dict[str, np.ndarray]:
    """What ``whole_group`` will need once the groups are split."""
    return {f"group_{name}": whole_group(fits, name) for name in ("chi2", "n_points", "curves")}


def in_split_group(fits: Fits) -> np.ndarray:
    """Which curves have lost, to indexing, some of those that they were fitted with."""
    held = group_total(fits, fits.solution.n_points)
    return has_solution(fits) & (held != whole_group(fits, "n_points"))


def bounds_of(fits: Fits) -> np.ndarray:
    """``(2, parameters, curves)``, infinite where none was given."""
    if "bounds" in fits.remembered:
        return fits.remembered["bounds"]
    count, curves = len(fits.names), len(fits.solution.cost)
    sides = np.broadcast_to([[[-np.inf]], [[np.inf]]], (2, count, curves))
    if fits.snapshot is None:
        return sides
    job = fits.request
    given = job.low[:count], job.high[:count]
    if not any(np.isfinite(side).any() for side in given):
        return sides
    return np.where(np.isnan(given), sides, given)


def is_bounded(fits: Fits) -> bool:
    return bool(np.isfinite(bounds_of(fits)[:, list(fits.parameters.free)]).any())


def fixed_names(fits: Fits) -> frozenset[str]:
    """The parameters that every curve had fixed, or held between equal bounds."""
    low, high = bounds_of(fits)
    held, moving = (low == high).all(1), {*fits.parameters.free, *fits.parameters.tied}
    return frozenset(n for i, n in enumerate(fits.names) if held[i] or i not in moving)

"""What ``fit_mixture`` returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING, Any, Literal, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri
lazy import pyarrow as pa

from jaxfit.data.curves import Curves
from jaxfit.inference.bands import check_band, noise_setting
from jaxfit.inference.derive import Quantity, note_key, read_quantities, x_ranges
from jaxfit.inference.fits import Fits, bounds_of
from jaxfit.inference.refits import in_blocks
from jaxfit.inference.residuals import positions, tail_of
from jaxfit.inference.tables import estimate_columns, status_column, with_keys
from jaxfit.inference.wording import explain
from jaxfit.mixture.density import NOISE, SCATTER, Variables
from jaxfit.mixture.modes import drawn_curves
from jaxfit.mixture.specification import Specification
from jaxfit.mixture.stages import (
    LEVELS,
    SAMPLERS,
    Marginal,
    Samples,
    Statistics,
    marginal,
    quantity_draws,
    sample,
    with_nuisance,
)
from jaxfit.models.base import Model
from jaxfit.models.dose_response import note_codes
from jaxfit.status import Status, count_statuses, require
lazy from jaxfit.mixture.pictures import corner, plot

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_BLOCK = 2**21  # values of the model at a time


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The posteriors of one curve or a batch, as NumPy arrays in the batch's shape and order.

    Below, ``...`` is that shape. For a single curve it is empty, and the values are scalars.
    ``posterior[index]`` holds some of the curves, as in ``posterior[posterior.ok]``.
    """

    _variables: Variables
    _plain: Fits  # the least-squares fit, which holds the model, the points and the keys
    _samples: Samples
    _specification: Specification | None  # to sample again by, for as long as it has the points

    @property
    def model(self) -> Model:
        """The model that was fitted."""
        return self._plain.model

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch: that of y, less its points."""
        return self._plain.shape

    @property
    def keys(self) -> "pa.Table | None":
        """From ``fit_table``, the ``by`` columns with a row for each curve. Otherwise None."""
        return self._plain.keys

    @property
    def names(self) -> tuple[str, ...]:
        """The model's parameters, fixed and tied ones too, then the noise's and the outliers'."""
        return self._variables.names

    @property
    def varying(self) -> tuple[str, ...]:
        """The free parameters, less any that is held at one value for every curve."""
        held = {n for n, e in self.ess.items() if np.isinf(e).any() and not np.isfinite(e).any()}
        return tuple(name for name in self.ess if name not in held)

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        """``{name: (..., chains · draws)}``, with the chains end to end, for all of ``params``."""
        draws = self._draws
        shape = (*self.shape, prod(self._draw_shape))
        return {
            name: draws[name].reshape(shape)
            if name in draws
            else np.broadcast_to(np.expand_dims(value, -1), shape)
            for name, value in self.params.items()
        }

    @cached_property
    def params(self) -> dict[str, np.ndarray]:
        """``{name: (...)}``: the medians of the parameters, then of any derived quantities."""
        return {name: self._plain.shaped(m.quantiles[0]) for name, m in self._marginals.items()}

    @cached_property
    def stderr(self) -> dict[str, np.ndarray]:
        """``{name: (...)}``: the standard deviations. Zero for a fixed parameter."""
        return {name: self._plain.shaped(m.stderr) for name, m in self._marginals.items()}

    @cached_property
    def r_hat(self) -> dict[str, np.ndarray]:
        """``{name: (...)}``, for the free parameters: the split, rank-normalised R-hat."""
        return self._of_free(self._statistics.r_hat)

    @cached_property
    def ess(self) -> dict[str, np.ndarray]:
        """``{name: (...)}``, for the free parameters: the bulk effective sample size."""
        return self._of_free(self._statistics.ess)

    @property
    def divergences(self) -> np.ndarray:
        """``(...)``: how many transitions diverged after warm-up."""
        return self._plain.shaped(self._statistics.divergences)

    @property
    def sampler(self) -> np.ndarray:
        """``(...)``: which of "HMC", "NUTS" and "SVI" gave the draws, or "" if none did."""
        return self._plain.shaped(np.array(SAMPLERS)[self._statistics.sampler])

    @property
    def status(self) -> Any:
        """``(...)``: how sampling ended, as the codes of ``Status``.

        ``MAX_ITERATIONS`` is poor mixing, ``STALLED`` too many divergences, and ``OVERCLIPPED`` a
        run of outliers that carries the signal.
        """
        codes = self._plain.shaped(self._statistics.status)
        return codes if self.shape else Status(codes)

    @property
    def ok(self) -> np.ndarray:
        """``(...)``: whether the chains mixed, and the outliers are not the signal itself."""
        return self._plain.shaped(self._statistics.status == Status.CONVERGED)

    @property
    def n_points(self) -> np.ndarray:
        """``(...)``: the points that were used, limits and outliers included."""
        return self._plain.n_points

    @property
    def n_outliers(self) -> np.ndarray:
        """``(...)``: the expected number of outliers."""
        return self._plain.shaped(self._statistics.n_outliers)

    @property
    def outlier_probability(self) -> Any:
        """For each point, in the form of y. It is NaN for one that was left out."""
        return self._plain.job.curves.shaped(self._samples.outlier_probability)  # type: ignore[arg-type]

    def interval(self, level: float = 0.95) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Equal-tailed credible intervals ``{name: (low, high)}``, for every entry of ``params``.

        Parameters
        ----------
        level
            The probability within. Without the draws it must be 0.5, 0.68, 0.9, 0.95 or 0.99.
        """
        found = {}
        for name, kept in self._marginals.items():
            if level in LEVELS:
                ends = kept.quantiles[1 + 2 * LEVELS.index(level) :]
            else:
                draws = self.samples[name].reshape(len(kept.stderr), *self._draw_shape)
                ends = marginal(draws, np.array([0.5, *tails(level)])).quantiles[1:]
                ends = np.where(np.isnan(kept.quantiles[0]), np.nan, ends)
            found[name] = self._plain.shaped(ends[0]), self._plain.shaped(ends[1])
        return found

    def derive(self, /, *names: str, **functions: Callable | str) -> Self:
        """The posterior with further entries in ``params``, ``stderr``, ``samples`` and tables.

        Each is worked out for every draw. If the draws were not kept, the curves are sampled again
        with the same seed, which takes as long as it did before.

        Parameters
        ----------
        *names
            The model's own quantities, such as ``"t_peak"`` or ``"ic50"``.
        **functions
            ``jax.numpy`` functions that ask by argument name for parameters, ``x_min``, ``x_max``
            or other quantities.
        """
        plain, (statistics, draws, probability) = self._plain, self._samples
        new = read_quantities(with_nuisance(plain, self._variables), names, functions)
        if draws is not None:
            derived = {name: self._quantity_draws(quantity) for name, quantity in new.items()}
            draws, marginals = draws | derived, {n: marginal(d) for n, d in derived.items()}
        elif self._specification is not None:
            sampling = self._specification.sampling._replace(keep_samples=False)
            again = sample(replace(self._specification, job=plain.job, sampling=sampling), new)[1]
            marginals = {name: again.statistics.marginals[name] for name in new}
        else:
            raise ValueError(
                "derive needs the draws or the points, and this posterior holds neither. Give "
                "fit_table keep_data=True, or give the quantities to fit_to_file as derive."
            )
        statistics = statistics._replace(marginals=statistics.marginals | marginals)
        plain = replace(plain, quantities={**plain.quantities, **new})
        return replace(self, _plain=plain, _samples=Samples(statistics, draws, probability))

    def predict(self, x: Any) -> Any:
        """The posterior median of each curve at ``x``, shaped ``(..., M)``. It needs the draws.

        Parameters
        ----------
        x : (M,) or (..., M)
            In any form that the fit takes.
        """
        return self._quantiles_at(x, [0.5])[0]

    def band(
        self,
        x: Any = None,
        level: float = 0.95,
        kind: Literal["confidence", "prediction"] = "confidence",
        *,
        sigma: ArrayLike | None = None,
    ) -> tuple[Any, Any]:
        """The limits ``(low, high)`` at each ``x``, shaped as ``predict(x)`` is.

        Parameters
        ----------
        x
            As for ``predict``. By default, the fitted points.
        level
            The probability that the band holds at any one x.
        kind
            ``"confidence"`` for the true curve, or ``"prediction"`` for a new measurement that is
            not an outlier.
        sigma : broadcasts against x
            That of the new points, to which any scatter is added. By default it is typical of the
            curve's fitted points.
        """
        low, high = self._quantiles_at(x, tails(level), kind, sigma)
        return low, high

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """A Matplotlib figure of the points, shaded by outlier probability, and the model's band.

        Of a batch, it shows the first 12 curves.

        Parameters
        ----------
        ax
            Axes to draw a single curve on. By default a figure is made.
        """
        return plot(self, ax)

    def corner(self, names: Sequence[str] | None = None) -> "Figure":
        """A Matplotlib figure of one curve's draws, for each pair of parameters.

        Parameters
        ----------
        names
            Any that are not fixed, derived quantities included. By default, ``varying``.
        """
        return corner(self, names)

    def to_arrow(self) -> "pa.Table":
        """A table with a row per curve: its keys, ``NAME`` and ``NAME_err``, then statistics.

        ``r_hat`` and ``ess`` are the worst of any parameter.
        """
        statistics, quantities = self._statistics, self._plain.quantities
        notes = [
            (note_key(name), pa.array([None, *quantities[name].notes], pa.string()).take(codes))
            for name, codes in self._note_codes.items()
        ]
        columns = [
            *estimate_columns(self.params, self.stderr, self._plain),
            *notes,
            ("n_points", np.ravel(self.n_points)),
            ("n_outliers", statistics.n_outliers),
            ("r_hat", np.fmax.reduce(statistics.r_hat)),
            ("ess", np.fmin.reduce(statistics.ess)),
            ("divergences", statistics.divergences),
            ("ok", np.ravel(self.ok)),
            ("status", status_column(statistics.status)),
        ]
        return with_keys(columns, self.keys, self._plain.coords)

    def to_pandas(self) -> "pandas.DataFrame":
        """``to_arrow``, as a DataFrame."""
        return self.to_arrow().to_pandas(integer_object_nulls=True)

    def to_arviz(self) -> Any:
        """The draws for ArviZ, with dimensions chain, draw and the batch's.

        They are those of ``varying``, of tied parameters and of derived quantities.
        """
        arviz, like = require("arviz", "arviz"), self._plain.coords
        shape = (*self.shape, *self._draw_shape)
        group = {
            name: np.moveaxis(self._draws[name].reshape(shape), (-2, -1), (0, 1))
            for name in (*self.varying, *self._plain.quantities)
        }
        dims = ["curve"] if len(self.shape) == 1 else [f"curve_{i}" for i in range(len(self.shape))]
        coords = {}
        if like is not None:
            dims, coords = list(like.dims), {dim: like[dim].values for dim in like.dims}
        named = dict.fromkeys(group, dims)
        return arviz.from_dict({"posterior": group}, dims=named, coords=coords)

    def explain(self) -> str:
        """How a single curve fared, as the rest of a sentence."""
        if self.shape:
            raise ValueError("explain is for one curve: choose it, as in posterior[0].explain().")
        if self.status >= Status.NONFINITE and self.status == self._plain.status:
            return explain(self._plain)
        if self.status in _EXPLANATIONS:
            return _EXPLANATIONS[self.status]
        worst = max(self.r_hat, key=lambda name: np.nan_to_num(self.r_hat[name], nan=np.inf))
        fewest = min(self.ess, key=lambda name: np.nan_to_num(self.ess[name]))
        return (
            f"has an r_hat of {self.r_hat[worst]:.3f} for {worst}, {self.ess[fewest]:.0f} "
            f"effective draws of {fewest} and {self.divergences} divergences"
        )

    def _with_status(self, chosen: np.ndarray, status: Status) -> Self:
        """With a more exact reason why some curves could not be fitted."""

        def marked(part: Any) -> Any:
            return part._replace(status=np.where(chosen, status, part.status).astype(np.int32))

        solution, statistics = marked(self._plain.solution), marked(self._statistics)
        plain = replace(self._plain, solution=solution)
        return replace(self, _plain=plain, _samples=self._samples._replace(statistics=statistics))

    def with_keys(self, keys: "pa.Table | None") -> Self:
        """The posterior with other ``keys``, which lead its tables and label its pictures.

        Parameters
        ----------
        keys
            A row for each curve, or None for no keys.
        """
        return replace(self, _plain=replace(self._plain, keys=keys))

    def without_data(self) -> Self:
        """The summaries alone, without the points and the draws."""
        plain = replace(self._plain, snapshot=None, remembered={"bounds": bounds_of(self._plain)})
        return type(self)(self._variables, plain, Samples(self._statistics, None, None), None)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """One flat posterior from several.

        Parameters
        ----------
        parts
            Posteriors of the same model with the same options.
        """

        def joined(trees: list, axis: int) -> Any:
            if any(tree is None for tree in trees):
                return None
            return jax.tree.map(lambda *arrays: np.concatenate(arrays, axis), *trees)

        plain = Fits.concatenate([part._plain for part in parts])
        fields = zip(*(part._samples for part in parts), strict=True)
        samples = Samples(*map(joined, map(list, fields), (-1, 0, 0), strict=False))
        specification: Any = None
        table = joined([part._specification and part._specification.table for part in parts], -1)
        if table is not None:
            specification = replace(parts[0]._specification, job=plain.request, table=table)  # type: ignore[type-var]
        return cls(parts[0]._variables, plain, samples, specification)

    def __len__(self) -> int:
        return len(self._plain)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        if isinstance(index, str):
            raise IndexError(f"An index chooses curves. For a parameter, use params[{index!r}].")
        plain, (statistics, draws, probability) = self._plain[index], self._samples
        rows = np.ravel(np.arange(prod(self.shape)).reshape(self.shape)[index])
        statistics = jax.tree.map(lambda array: array[..., rows], statistics)
        if probability is not None:
            probability = probability[self._plain.request.curves.points_of(rows)]
        samples = Samples(statistics, jax.tree.map(lambda array: array[rows], draws), probability)
        specification = self._specification and self._specification.take(rows, plain.request)
        return type(self)(self._variables, plain, samples, specification)

    def __repr__(self) -> str:
        name = self.model.name
        if self.shape:
            parts = [f"{count:,} {kind}" for kind, count in count_statuses(self.status).items()]
            return f"<Posterior of {name}, shape {self.shape}: {', '.join(parts)}>"
        parts = [f"{key}={value:.6g}±{self.stderr[key]:.2g}" for key, value in self.params.items()]
        return f"<Posterior of {name}, {self.status.name.lower()}: {', '.join(parts)}>"

    @property
    def _statistics(self) -> Statistics:
        return self._samples.statistics

    @property
    def _draws(self) -> dict[str, np.ndarray]:
        if self._samples.draws is None:
            raise ValueError("This needs the draws, which were not kept: use keep_samples=True.")
        return self._samples.draws

    @property
    def _draw_shape(self) -> tuple[int, ...]:
        """(chains, draws)"""
        return next(iter(self._draws.values())).shape[1:]

    @cached_property
    def _note_codes(self) -> dict[str, np.ndarray]:
        """For each dose that has notes, why its median is not among the tested doses, or zero."""
        solution, sampled = self._plain.solution, self._statistics.sampler > 0
        medians = {name: m.quantiles[0] for name, m in self._statistics.marginals.items()}
        return {
            name: sampled * note_codes(medians[name], solution.x_min_positive, solution.x_max)
            for name, quantity in self._plain.quantities.items()
            if quantity.notes
        }

    @cached_property
    def _marginals(self) -> dict[str, Marginal]:
        """In the order of ``params``, and NaN for a dose that has a note."""
        marginals = self._statistics.marginals
        found = {name: marginals[name] for name in (*self.names, *self._plain.quantities)}
        for name, codes in self._note_codes.items():
            found[name] = Marginal(*(np.where(codes == 0, part, np.nan) for part in found[name]))
        return found

    def _of_free(self, rows: np.ndarray) -> dict[str, Any]:
        names = (self.names[index] for index in self._variables.free)
        return dict(zip(names, map(self._plain.shaped, rows), strict=True))

    def _values(self, rows: np.ndarray) -> np.ndarray:
        """``(all parameters, curves, chains · draws)``, for the curves numbered ``rows``."""
        values = np.empty((len(self.names), len(rows), prod(self._draw_shape)))
        for index, name in enumerate(self.names):
            held = self._draws.get(name, self._statistics.marginals[name].quantiles[0])
            values[index] = held[rows].reshape(len(rows), -1)
        return values

    def _quantity_draws(self, quantity: Quantity) -> np.ndarray:
        count, shape = prod(self.shape), self._draw_shape
        found, ranges = np.full((count, *shape), np.nan), x_ranges(self._plain)
        sampled = np.flatnonzero(self._statistics.sampler > 0)
        for rows in in_blocks(sampled, np.full(len(sampled), prod(shape)), _BLOCK):
            values = self._values(rows).reshape(-1, len(rows), *shape)
            found[rows] = quantity_draws(quantity, ranges[:, rows], values)
        return found

    def _quantiles_at(
        self, x: Any, shares: Sequence[float], kind: str = "confidence", sigma: Any = None
    ) -> list[Any]:
        """``_curve_quantiles`` at the user's x, or at the data, and in that form."""
        plain = self._plain
        check_band(plain, kind, sigma)
        curves, single = (positions(plain), False) if x is None else plain.points_at(x)
        if kind == "prediction":
            nuisance = self.names[self._variables.n_model :]
            if sigma is None and SCATTER in nuisance and not plain.noise.absolute:
                sigma = 0  # the scatter is all of the noise
            sigma = np.sqrt(noise_setting(plain, curves, x is None, sigma))
        shaped = map(curves.shaped, self._curve_quantiles(curves, shares, sigma))
        return [each[..., 0][()] if single else each for each in shaped]

    def _curve_quantiles(
        self, curves: Curves, shares: Sequence[float], sigma: np.ndarray | None = None
    ) -> np.ndarray:
        """``(shares, points)``: quantiles of the model over the draws, at these curves' points.

        Given each point's ``sigma``, noise is added to each draw.
        """
        own, count = self._variables.n_model, prod(self._draw_shape)
        # Evenly spaced deviates, in a fixed order, add less Monte Carlo error than random ones.
        deviates = np.random.default_rng(0).permutation(ndtri((np.arange(count) + 0.5) / count))
        found = np.empty((len(shares), curves.offsets[-1]))
        for rows in in_blocks(np.arange(len(curves)), curves.lengths * count, _BLOCK):
            values, points = self._values(rows), curves.points_of(rows)
            drawn = drawn_curves(self._plain.source, curves.take(rows), values[:own])
            if sigma is not None:
                noise = {
                    name: draws.T.repeat(curves.lengths[rows], axis=1)
                    for name, draws in zip(self.names[own:], values[own:], strict=True)
                    if name in (NOISE, SCATTER)
                }
                deviation = np.hypot(noise.get(NOISE, 1) * sigma[points], noise.get(SCATTER, 0))
                drawn += deviates[:, None] * deviation
            with np.errstate(invalid="ignore"):  # a point left out may have an infinite sigma
                found[:, points] = np.quantile(drawn.T.copy(), shares, axis=1)
        return found


_EXPLANATIONS = {
    Status.BAD_DATA: (
        "has bounds that cross, or a prior with an infinite mean or a width of zero or less"
    ),
    Status.TOO_FEW_POINTS: (
        "has too few measurements beside its limits to scale the default priors by. Give every "
        "parameter, and any noise, a prior of your own"
    ),
    Status.OVERCLIPPED: (
        "has outliers that are a run of neighbouring points that carries the signal. "
        "Change the model so that it follows them, or leave them out if they are bad"
    ),
}


def tails(level: float) -> list[float]:
    """The probabilities below the two ends of an equal-tailed interval."""
    tail = tail_of(level)
    return [tail, 1 - tail]

"""What ``fit_mixture`` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Self

import jax
import numpy as np

from jaxfit.inference.fits import Fits
from jaxfit.inference.tables import estimate_columns, status_column, with_keys
from jaxfit.inference.wording import explain
from jaxfit.mixture.bands import curve_quantiles, tails
from jaxfit.mixture.density import Structure
from jaxfit.mixture.diagnostics import LEVELS
from jaxfit.mixture.sampling import SAMPLERS, Record
from jaxfit.status import Status, count_statuses, require


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """The posteriors of one curve or a batch, as NumPy arrays in the batch's shape and order.

    ``samples``, ``params`` (medians), ``stderr``, ``r_hat`` and ``ess`` are dicts by name.
    ``ok`` is true where the chains mixed, and the outliers are not the signal itself.
    """

    structure: Structure
    plain: Fits  # the least-squares fit, which holds the model and the data
    record: Record
    draws: np.ndarray | None  # (free parameters, curves, chains, draws)
    probabilities: np.ndarray | None  # flat, of each point being an outlier
    keys: Any = None  # a pyarrow.Table with a row per curve

    @property
    def names(self) -> tuple[str, ...]:
        """The model's parameters, fixed ones included, then the noise's and the outliers'."""
        return self.structure.names

    @property
    def varying(self) -> tuple[str, ...]:
        """The free parameters, less any that is held at one value for every curve."""
        held = {n for n, e in self.ess.items() if np.isinf(e).any() and not np.isfinite(e).any()}
        return tuple(name for name in self.ess if name not in held)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.plain.shape

    @cached_property
    def samples(self) -> dict[str, np.ndarray]:
        """``(..., draws)``, with the chains end to end."""
        if self.draws is None:
            raise ValueError("This needs the draws, which were not kept: use keep_samples=True.")
        shape = (*self.shape, prod(self.draws.shape[2:]))
        free = dict(zip(self.structure.free, self.draws, strict=True))
        return {
            name: free[index].reshape(shape)
            if index in free
            else np.broadcast_to(np.expand_dims(self.params[name], -1), shape)
            for index, name in enumerate(self.names)
        }

    @cached_property
    def params(self) -> dict[str, Any]:
        return self._by_name(self.record.summary.quantiles[:, 0])

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """The posterior's standard deviations."""
        return self._by_name(self.record.summary.stderr)

    @cached_property
    def r_hat(self) -> dict[str, Any]:
        """For the free parameters: the split, rank-normalised R-hat."""
        return self._of_free(self.record.summary.r_hat)

    @cached_property
    def ess(self) -> dict[str, Any]:
        """For the free parameters: the bulk effective sample size."""
        return self._of_free(self.record.summary.ess)

    @property
    def divergences(self) -> Any:
        return self.plain.shaped(self.record.divergences)

    @property
    def sampler(self) -> Any:
        """Which of "HMC", "NUTS" and "SVI" gave the draws."""
        return self.plain.shaped(np.array(SAMPLERS)[self.record.sampler])

    @property
    def status(self) -> Any:
        codes = self.plain.shaped(self.record.status)
        return codes if self.shape else Status(codes)

    @property
    def ok(self) -> Any:
        return self.plain.shaped(self.record.status == Status.CONVERGED)

    @property
    def n_points(self) -> Any:
        return self.plain.n_points

    @property
    def n_outliers(self) -> Any:
        """The expected number of outliers."""
        return self.plain.shaped(self.record.n_outliers)

    @property
    def outlier_probability(self) -> Any:
        """For each point, in the form of y. It is NaN for one that was left out."""
        curves = self.plain.job.curves
        assert self.probabilities is not None
        return curves.shaped(self.probabilities)

    def interval(self, level: float = 0.95) -> dict[str, tuple[Any, Any]]:
        """``{name: (low, high)}``: the equal-tailed credible intervals."""
        if level not in LEVELS:
            shares = tails(level)
            return {name: (*np.quantile(d, shares, axis=-1),) for name, d in self.samples.items()}
        row = 1 + 2 * LEVELS.index(level)
        low, high = (self._by_name(self.record.summary.quantiles[:, row + i]) for i in (0, 1))
        return {name: (low[name], high[name]) for name in self.names}

    def predict(self, x: Any) -> Any:
        """The posterior median of each curve at ``x``, which broadcasts against ``(..., M)``."""
        return curve_quantiles(self, x, [0.5])[0]

    def band(
        self, x: Any = None, level: float = 0.95, kind: str = "confidence", *, sigma: Any = None
    ) -> tuple[Any, Any]:
        """``(low, high)`` at ``x`` or at the data: for the curve, or with ``kind="prediction"``
        for a new point that is not an outlier. ``sigma`` is as for ``FitResult.band``, and any
        scatter is added to it."""
        low, high = curve_quantiles(self, x, tails(level), kind, sigma)
        return low, high

    def plot(self, ax: Any = None) -> Any:
        """A Matplotlib figure of the data, shaded by outlier probability, and the model's band."""
        from jaxfit.mixture.pictures import plot

        return plot(self, ax)

    def corner(self, names: Sequence[str] | None = None) -> Any:
        """A Matplotlib figure of one curve's draws, for each pair of free parameters."""
        from jaxfit.mixture.pictures import corner

        return corner(self, names)

    def to_arrow(self) -> Any:
        """A ``pyarrow.Table`` with a row per curve. ``r_hat`` and ``ess`` are the worst ones."""
        summary = self.record.summary
        columns = [
            *estimate_columns(self.params, self.stderr),
            ("n_points", np.ravel(self.n_points)),
            ("n_outliers", self.record.n_outliers),
            ("r_hat", np.fmax.reduce(summary.r_hat)),
            ("ess", np.fmin.reduce(summary.ess)),
            ("divergences", self.record.divergences),
            ("ok", np.ravel(self.ok)),
            ("status", status_column(self.record.status)),
        ]
        return with_keys(columns, self.keys, self.plain.coords)

    def to_pandas(self) -> Any:
        """A ``pandas.DataFrame`` with a row per curve."""
        return self.to_arrow().to_pandas(integer_object_nulls=True)

    def to_arviz(self) -> Any:
        """The free parameters' draws for ArviZ, with dimensions chain, draw and the batch's."""
        arviz, samples, like = require("arviz", "arviz"), self.samples, self.plain.coords
        assert self.draws is not None
        shape = (*self.shape, *self.draws.shape[2:])
        group = {n: np.moveaxis(samples[n].reshape(shape), (-2, -1), (0, 1)) for n in self.varying}
        dims = ["curve"] if len(self.shape) == 1 else [f"curve_{i}" for i in range(len(self.shape))]
        coords = {}
        if like is not None:
            dims, coords = list(like.dims), {dim: like[dim].values for dim in like.dims}
        labels = {"dims": dict.fromkeys(group, dims), "coords": coords}
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(posterior=group, **labels)
        return arviz.from_dict({"posterior": group}, **labels)

    def explain(self) -> str:
        """How a single curve fared, as the rest of a sentence."""
        if self.shape:
            raise ValueError("explain is for one curve: choose it, as in posterior[0].explain().")
        if self.status >= Status.NONFINITE:
            same = self.plain.status == self.status
            return explain(self.plain) if same else "has bounds that cross"
        if self.status == Status.OVERCLIPPED:
            return (
                "has outliers that are a run of neighbouring points that carries the signal. "
                "Change the model so that it follows them, or leave them out if they are bad"
            )
        worst = max(self.r_hat, key=lambda name: np.nan_to_num(self.r_hat[name], nan=np.inf))
        fewest = min(self.ess, key=lambda name: np.nan_to_num(self.ess[name]))
        return (
            f"has an r_hat of {self.r_hat[worst]:.3f} for {worst}, {self.ess[fewest]:.0f} "
            f"effective draws of {fewest} and {self.divergences} divergences"
        )

    def with_keys(self, keys: Any) -> Self:
        """As ``FitResult.with_keys``."""
        return replace(self, keys=keys)

    def without_data(self) -> Self:
        """The summaries alone, without the points and the draws."""
        plain = replace(self.plain, snapshot=None)
        return replace(self, plain=plain, draws=None, probabilities=None)

    def __len__(self) -> int:
        return len(self.plain)

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> Self:
        """The posteriors of some of the curves, indexed as the batch is."""
        rows = np.ravel(np.arange(prod(self.shape)).reshape(self.shape)[index])
        probabilities = self.probabilities
        if probabilities is not None:
            probabilities = probabilities[self.plain.job.curves.points_of(rows)]
        return replace(
            self,
            plain=self.plain[index],
            record=jax.tree.map(lambda array: array[..., rows], self.record),
            draws=None if self.draws is None else self.draws[:, rows],
            probabilities=probabilities,
            keys=None if self.keys is None else self.keys.take(rows),
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """One flat posterior from several for the same model with the same options."""

        def joined(arrays: list, axis: int) -> np.ndarray | None:
            return None if any(a is None for a in arrays) else np.concatenate(arrays, axis)

        plain = Fits.concatenate([replace(part.plain, keys=part.keys) for part in parts])
        return cls(
            parts[0].structure,
            replace(plain, keys=None),
            jax.tree.map(lambda *a: np.concatenate(a, -1), *(part.record for part in parts)),
            joined([part.draws for part in parts], 1),
            joined([part.probabilities for part in parts], 0),
            plain.keys,
        )

    def __repr__(self) -> str:
        name = self.plain.model.name
        if self.shape:
            parts = [f"{count:,} {kind}" for kind, count in count_statuses(self.status).items()]
            return f"<Posterior of {name}, shape {self.shape}: {', '.join(parts)}>"
        parts = [f"{key}={value:.6g}±{self.stderr[key]:.2g}" for key, value in self.params.items()]
        return f"<Posterior of {name}, {self.status.name.lower()}: {', '.join(parts)}>"

    def _by_name(self, rows: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.names, map(self.plain.shaped, rows), strict=True))

    def _of_free(self, rows: np.ndarray) -> dict[str, Any]:
        return {self.names[index]: self.plain.shaped(rows[index]) for index in self.structure.free}

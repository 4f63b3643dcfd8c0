"""The real catalogs of the reference data, with their bounds and lowest known costs."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import curve_fit

FOLDER = Path(os.environ.get("JAXFIT_REFERENCE_DATA", Path(__file__).parents[2] / "shared/data"))


class Catalog(NamedTuple):
    model: str
    options: dict
    columns: list  # x, y and perhaps sigma, each a list of arrays
    best: np.ndarray  # NaN where it is not known
    scipy_one: Callable

    def fit(self):
        import jaxfit

        return jaxfit.fit(jaxfit.models.lookup(self.model), *self.columns, **self.options)

    def scipy_loop(self):
        """Each curve's chi2 from a bounded ``curve_fit``, started as a careful user would."""
        chi2 = np.full(len(self.best), np.nan)
        with warnings.catch_warnings(action="ignore"):
            for index, curve in enumerate(zip(*self.columns, strict=True)):
                try:
                    if len(curve[0]) >= 4:
                        chi2[index] = (self.scipy_one(*curve)[2]["fvec"] ** 2).sum()
                except RuntimeError:
                    continue
        return chi2

    def share_at_best(self, chi2):
        return (chi2 <= 1.01 * self.best)[np.isfinite(self.best)].mean()


def supernovae(folder=FOLDER):
    def bazin(t, amplitude, t0, rise, fall):
        return amplitude * np.exp((t0 - t) / fall) / (1 + np.exp((t0 - t) / rise))

    def scipy_one(t, flux, error):
        start = [1.5 * flux.max(), t[flux.argmax()] - 5, 3, 20]
        box = [0, -np.inf, 0.2, 1], [np.inf, np.inf, 50, 300]
        return curve_fit(bazin, t, flux, start, error, bounds=box, full_output=True)

    bounds = {"amplitude": (0, None), "rise": (0.2, 50), "fall": (1, 300)}
    data = _with_best(folder, "ztf_snia", ["object", "band"], ["mjd", "flux", "flux_err"])
    return Catalog("bazin", {"bounds": bounds, "fixed": {"baseline": 0}}, *data, scipy_one)


def screen(folder=FOLDER):
    def hill(dose, e0, einf, ec50, slope):
        return e0 + (einf - e0) * dose**slope / (dose**slope + ec50**slope)

    bounds = {"e0": (0, 2), "einf": (0, 2), "ec50": (1e-3, 1e6), "slope": (0.2, 10)}

    def scipy_one(dose, y):
        start = [*np.clip([y[0], y[-1]], 0.01, 1.99), np.median(dose), 1]
        return curve_fit(
            hill, dose, y, start, bounds=np.array([*bounds.values()]).T, full_output=True
        )

    data = _with_best(folder, "sarcoma", ["name"], ["dose_nM", "viability"])
    return Catalog("hill", {"bounds": bounds}, *data, scipy_one)


class Events(NamedTuple):
    """Light curves, with a chi2 for each that the fit should come near."""

    model: str
    options: dict
    columns: list
    reference: np.ndarray

    fit = Catalog.fit

    def excess(self, result):
        """chi2 above the reference, in units of that per degree of freedom where it is above 1."""
        return (result.chi2 - self.reference) / np.maximum(self.reference / result.dof, 1)


def plateaus(folder=FOLDER):
    """The supernovae of 12 points or more, with the lowest known chi2 of Villar's model."""
    names = ["mjd", "flux", "flux_err"]
    best = pd.read_csv(folder / "ztf_snia_villar_best.csv")
    table = pd.read_csv(folder / "ztf_snia.csv").merge(best)
    _, (*columns, chi2) = _curves(table, ["object", "band"], [*names, "best_chi2"])
    bounds = {"rise": (0.2, 50), "fall": (1, 300), "plateau": (1, 150)}
    options = {"bounds": bounds, "fixed": {"baseline": 0}}
    return Events("villar", options, columns, np.array([values[0] for values in chi2]))


def lenses(folder=FOLDER):
    """OGLE's alerts in flux, with the chi2 at its published parameters."""
    table = pd.read_parquet(folder / "ogle.parquet").astype({"mag": float})
    table["flux"] = 10 ** (-0.4 * (table.mag - 18))
    table["error"] = 0.4 * np.log(10) * table.flux * table.mag_err
    keys, columns = _curves(table, ["event"], ["hjd", "flux", "error"])
    published = keys.merge(pd.read_csv(folder / "ogle_published.csv"), how="left")
    return Events("microlens", {}, columns, published.chi2_published.to_numpy())


def rr_lyrae(folder=FOLDER):
    """Times, magnitudes and errors for each star and band, and its published period."""
    table = pd.read_parquet(folder / "rrlyrae.parquet").query("mag < 90")
    _, (*columns, period) = _curves(table, ["star", "band"], ["mjd", "mag", "mag_err", "period"])
    return columns, np.array([values[0] for values in period])


def _with_best(folder, name, by, names):
    keys, columns = _curves(pd.read_csv(folder / f"{name}.csv").dropna(subset=names), by, names)
    best = keys.merge(pd.read_csv(folder / f"{name}_best.csv"), how="left").best_chi2
    return columns, best.to_numpy()


def _curves(table, by, names):
    rows = list(table.groupby(by).indices.values())
    columns = [table[name].to_numpy(float) for name in names]
    return table[by].iloc[[each[0] for each in rows]], [[c[each] for each in rows] for c in columns]
